"""One rank of the job that `./dev bench goodput` kills, and each way of saving it."""

import os
import shutil
import time
import warnings

import torch
import torch._dynamo  # An optimizer would import it, after the start-up that is not timed.
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import stepkeep

RANKS, WIDTH, LAYERS = 2, 512, 8
STATE_BYTES = 3 * 4 * LAYERS * WIDTH * (WIDTH + 1)
ON_DEVICE_SECONDS = 0.08  # Of each step, in which an accelerator would leave the cores free.


class NoSaves:
    def __init__(self, model, optimizer, root, every_steps):
        self.model, self.optimizer, self.root, self.every_steps = (
            model,
            optimizer,
            root,
            every_steps,
        )
        self.shared = root / "shared"

    def resume(self):
        return 0

    def step_end(self, step):
        if self.every_steps and step % self.every_steps == 0:
            self.save(step)


class TorchSave(NoSaves):
    name = "torch.save"

    def resume(self):
        if not (self.shared / "last.pt").exists():
            return 0
        with open(self.shared / "last.pt", "rb") as file:
            state = torch.load(file, weights_only=True)
        self.model.load_state_dict(state["model"])
        self.optimizer.load_state_dict(state["optimizer"])
        return state["step"]

    def save(self, step):
        if dist.get_rank() > 0:
            return
        state = {"model": self.model.state_dict(), "optimizer": self.optimizer.state_dict()}
        with open(self.shared / "next.pt", "wb") as file:
            torch.save(state | {"step": step}, file)
            os.fsync(file.fileno())
        (self.shared / "next.pt").replace(self.shared / "last.pt")


class DcpAsyncSave(NoSaves):
    name = "dcp.async_save"

    def __init__(self, *given):
        super().__init__(*given)
        self.group, self.pending = dist.new_group(backend="gloo"), None
        self.stager = DefaultStager(StagingOptions(False, False, False, False))

    def state(self):
        return dict(
            zip(("model", "optimizer"), get_state_dict(self.model, self.optimizer), strict=True)
        )

    def resume(self):
        step = max((int(each.parent.name) for each in self.shared.glob("*/.metadata")), default=0)
        if step:
            dcp.load(state := self.state(), checkpoint_id=self.shared / str(step))
            set_state_dict(
                self.model,
                self.optimizer,
                model_state_dict=state["model"],
                optim_state_dict=state["optimizer"],
            )
        return step

    def save(self, step):
        if self.pending:
            self.pending.result()
        self.pending = dcp.async_save(
            self.state(),
            checkpoint_id=self.shared / str(step),
            process_group=self.group,
            async_stager=self.stager,
        )


class Stepkeep(NoSaves):
    name = "stepkeep"

    def resume(self):
        self.checkpoints = stepkeep.Checkpointer(
            self.shared / "run",
            every_steps=self.every_steps,
            keep_last=2,
            local_dir=node_folder(self.root, dist.get_rank()),
            max_overhead="5%",
            quiet=True,
        )
        self.checkpoints.track(model=self.model, optimizer=self.optimizer)
        return self.checkpoints.on_train_begin().step

    def step_end(self, step):
        self.checkpoints.on_step_end(step)


def node_folder(root, rank):
    return root / f"node-{rank}"


def wipe(root, rank):
    shutil.rmtree(node_folder(root, rank), ignore_errors=True)


def train(kind, every_steps, root, life, rank, report):
    """Rank 0 sends the time when it is ready, and then the step and the time, after the resume and
    after each step."""
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    torch.manual_seed(0)
    dist.init_process_group("gloo", f"file://{root}/store-{life}", rank=rank, world_size=RANKS)
    layers = (each for _ in range(LAYERS) for each in (nn.Linear(WIDTH, WIDTH), nn.Tanh()))
    model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers))
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    saver = kind(model, optimizer, root, every_steps)
    send = report.send if rank == 0 else lambda _: None
    dist.barrier()
    send(time.monotonic())
    step = saver.resume()
    while True:
        send((step, time.monotonic()))
        optimizer.zero_grad()
        model(torch.randn(4, WIDTH)).square().mean().backward()
        time.sleep(ON_DEVICE_SECONDS)
        optimizer.step()
        saver.step_end(step := step + 1)
