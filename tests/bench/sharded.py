"""Measures sharded saves beside `dcp.async_save` and DeepSpeed's `save_checkpoint`."""

import argparse
import logging
import os
import re
import statistics
import time
import warnings
from pathlib import Path
from tempfile import TemporaryDirectory

os.environ |= {"DS_ACCELERATOR": "cpu", "GLOO_SOCKET_IFNAME": "lo"}

import deepspeed
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import stepkeep

WIDTH, SLACK = 1024, 128 << 20


def network(layers):
    return torch.nn.Sequential(*(torch.nn.Linear(WIDTH, WIDTH) for _ in range(layers)))


def with_fsdp2(layers):
    model, mesh = network(layers), init_device_mesh("cpu", (dist.get_world_size(),))
    for each in (*model, model):
        fully_shard(each, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.ones(1, WIDTH)).sum().backward()
    optimizer.step()
    return {"model": model, "optimizer": optimizer}


def with_zero3(layers):
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    deepspeed.utils.logger.setLevel(logging.ERROR)
    model, zero = network(layers), {"stage": 3, "reduce_bucket_size": 1 << 22}
    config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": zero}
    optimizer = torch.optim.AdamW(model.parameters())
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    engine.backward(engine(torch.ones(1, WIDTH)).sum())
    engine.step()
    return {"engine": engine}


class Stepkeep:
    def __init__(self, folder, items):
        self.checkpoints = stepkeep.Checkpointer(folder, quiet=True)
        self.checkpoints.track(**items)

    def save(self, step):
        self.checkpoints.save(step)
        return self.checkpoints.wait

    def restore(self, step):
        self.checkpoints.restore(step)


class Dcp:
    def __init__(self, folder, items):
        self.folder, self.parts = folder, (items["model"], items["optimizer"])

    def state(self):
        return dict(zip(("model", "optimizer"), get_state_dict(*self.parts), strict=True))

    def save(self, step):
        return dcp.async_save(self.state(), checkpoint_id=self.folder / str(step)).result

    def restore(self, step):
        dcp.load(state := self.state(), checkpoint_id=self.folder / str(step))
        set_state_dict(
            *self.parts, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
        )


class DeepSpeed:
    def __init__(self, folder, items):
        self.folder, self.engine = folder, items["engine"]

    def save(self, step):
        self.engine.save_checkpoint(self.folder, str(step))
        return lambda: self.sync(step)

    def sync(self, step):
        """DeepSpeed leaves its files in the page cache."""
        for path in (self.folder / str(step)).glob(f"zero_pp_rank_{dist.get_rank()}_*"):
            with path.open("rb") as file:
                os.fsync(file.fileno())

    def restore(self, step):
        self.engine.load_checkpoint(self.folder, str(step))


CASES = {
    "FSDP2, stepkeep": (with_fsdp2, Stepkeep),
    "FSDP2, `dcp.async_save`": (with_fsdp2, Dcp),
    "ZeRO-3, stepkeep": (with_zero3, Stepkeep),
    "ZeRO-3, `save_checkpoint`": (with_zero3, DeepSpeed),
}


def memory(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) << 10


def evict(folder):
    """A restore follows a restart, and finds nothing in the page cache."""
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def worst(value):
    dist.all_reduce(value := torch.tensor(float(value)), dist.ReduceOp.MAX)
    return value.item()


def measure(rank, arguments, case, folder, results):
    os.environ |= {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": str(arguments.ranks)}
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=arguments.ranks)
    warnings.simplefilter("ignore", FutureWarning)  # DeepSpeed calls deprecated collectives.
    build, kind = CASES[case]
    items = build(arguments.layers)
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before, contender, rows = memory("VmRSS"), kind(folder / "run", items), []
    for step in range(1, arguments.rounds + 2):
        os.sync()
        dist.barrier()
        began = time.perf_counter()
        finish = contender.save(step)
        stall = time.perf_counter() - began
        finish()
        durable = worst(time.perf_counter() - began)
        evict(folder / "run")
        dist.barrier()
        began = time.perf_counter()
        contender.restore(step)
        restore = time.perf_counter() - began
        rows.append((worst(stall), durable, worst(restore)))
    extra = worst(memory("VmHWM") - before)
    if rank == 0:  # The first round warms up.
        results.put((*map(statistics.median, zip(*rows[1:], strict=True)), extra))
    dist.barrier()
    os._exit(0)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--layers", type=int, default=80, help="of a million parameters each")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--dir", type=Path, default=Path("build"))
    arguments = parser.parse_args()
    share = arguments.layers * WIDTH * (WIDTH + 1) * 12 / arguments.ranks
    print(f"{arguments.ranks} ranks, each with {share / 2**20:.0f} MiB of weights and moments\n")
    print("| Case | Stall | Until durable | Restore | A rank's extra memory |\n|" + " --- |" * 5)
    found, results = {}, torch.multiprocessing.get_context("fork").SimpleQueue()
    for case in CASES:
        with TemporaryDirectory(dir=arguments.dir) as folder:
            given = (arguments, case, Path(folder).resolve(), results)
            torch.multiprocessing.start_processes(
                measure, given, arguments.ranks, start_method="fork"
            )
        *times, extra = found[case] = results.get()
        print(
            f"| {case} | {' | '.join(f'{each:.2f} s' for each in times)} | {extra / 2**20:.0f} MiB |"
        )

    peers = [row for case, row in found.items() if "stepkeep" not in case]
    stall, durable, restore, _ = map(min, zip(*peers, strict=True))
    limits = {
        "stall": 0.8 * stall,
        "until durable": durable,
        "restore": restore,
        "memory": share + SLACK,
    }
    for case in (each for each in CASES if "stepkeep" in each):
        rows = zip(limits.items(), found[case], strict=True)
        missed = [name for (name, limit), value in rows if value > limit]
        print(f"\n{case}: {'misses ' + ', '.join(missed) if missed else 'meets every target'}")


if __name__ == "__main__":
    main()
