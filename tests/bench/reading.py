"""Times what reads checkpoints, from a warm page cache, beside the same in safetensors and torch."""

import hashlib
import json
import os
import shutil
import subprocess
import time
from functools import partial
from pathlib import Path

import numpy as np
import torch
from ratio import Ratio
from safetensors.torch import load_file, save_file
from workload import SIZES, Gpt2, Size

import stepkeep

HALF_GPT2 = Size(6, 768, 25_000)  # 250 MB, far more than a cache holds.


def best_of(repeats, work, check, reset=lambda: None):
    """The least of a few times. The first also warms the cache."""
    times = []
    for _ in range(repeats):
        began = time.perf_counter()
        result = work()
        times.append(time.perf_counter() - began)
        check(result)
        del result
        reset()
    return min(times)


def command(*words, status=0):
    done = subprocess.run(
        ["stepkeep", *map(str, words), "--json"], capture_output=True, text=True, check=False
    )
    assert done.returncode == status, done.stdout + done.stderr
    return json.loads(done.stdout)


def equal_to(expected):
    def check(found):
        assert found.keys() == expected.keys()
        assert all(torch.equal(found[name], expected[name]) for name in expected)

    return check


def require(condition):
    assert condition


def save_both_ways(folder, weights, steps):
    """Saves each step as a checkpoint, and as a plain file. `weights` end as those of the last."""
    folder.mkdir()
    generator = torch.Generator().manual_seed(0)
    with stepkeep.Checkpointer(folder / "run", quiet=True) as checkpoints:
        checkpoints.track(model=weights)
        for step in steps:
            for tensor in weights.values():
                tensor.uniform_(-1, 1, generator=generator)
            checkpoints.save(step)
            save_file(weights, folder / f"{step}.safetensors")
            with (folder / f"{step}.safetensors").open("rb") as file:
                os.fsync(file.fileno())  # Or the disk would be busy during a measurement.
    return folder / "run", [folder / f"{step}.safetensors" for step in steps]


def measure_read(best_seconds, label, run, plain, weights):
    def ours():
        with stepkeep.Reader(run).open() as checkpoint:
            return checkpoint.read("model")

    def theirs():
        return {name: tensor.clone() for name, tensor in load_file(plain).items()}

    times = [best_seconds(work, equal_to(weights)) for work in (ours, theirs)]
    return Ratio(f"Reader.read, {label} / load_file and clone", *times, 1)


def measure_diff(best_seconds, label, run, plain):
    def ours():
        found = command("diff", 1, 2, "--in", run, status=1)["tensors"]
        return {each["name"]: (each["changed"], each["largest_difference"]) for each in found}

    def theirs():
        left, right = map(load_file, plain)
        return {
            f"model.{name}": (
                int(torch.count_nonzero(tensor != right[name])),
                float((tensor - right[name]).abs_().max()),
            )
            for name, tensor in left.items()
        }

    expected = theirs()

    def check(found):
        assert found.keys() == expected.keys()
        for name, (changed, largest) in expected.items():  # torch subtracts in float32.
            assert (found[name][0], np.float32(found[name][1])) == (changed, largest)

    times = [best_seconds(work, check) for work in (ours, theirs)]
    return Ratio(f"stepkeep diff, {label} / the same in torch", *times, 1)


def measure_load_weights(best_seconds, run, plain, weights):
    live = {name: torch.zeros_like(tensor) for name, tensor in weights.items()}

    def theirs():
        for name, tensor in load_file(plain).items():
            live[name].copy_(tensor)

    def clear():
        for tensor in live.values():
            tensor.zero_()

    with stepkeep.Checkpointer(run.with_name("new"), quiet=True) as checkpoints:
        checkpoints.track(model=live)
        times = [
            best_seconds(work, lambda _: equal_to(weights)(live), clear)
            for work in (lambda: checkpoints.load_weights(run), theirs)
        ]
    # It verifies all weights before it touches one, so it reads twice what the peer maps.
    return Ratio("load_weights / load_file and copy_", *times, 3)


def measure_export(best_seconds, name, words, make, out):
    """`make` gives the tensors that the command's `words` write. An export is durable, and has
    SHA256SUMS, so the peer's file is synced and hashed too."""

    def theirs():
        out.mkdir()
        save_file(make(), out / "model.safetensors")
        with (out / "model.safetensors").open("rb") as file:
            hashlib.file_digest(file, "sha256")
            os.fsync(file.fileno())

    is_right = equal_to(make())

    def check(_):
        files = out.glob("*.safetensors")
        is_right({name: each for file in files for name, each in load_file(file).items()})

    works = (lambda: command(*words, "--to", out), theirs)
    times = [best_seconds(work, check, lambda: shutil.rmtree(out)) for work in works]
    return Ratio(f"{name} / the same in torch, hashed and synced", *times, 1)


def measure_copy(best_seconds, run, out):
    def theirs():
        subprocess.run(["cp", "-r", run / "step-00000002", out], check=True)
        subprocess.run(["sync", *out.iterdir()], check=True)

    def check(_):
        command("verify", out)

    works = (lambda: command("copy", run, out, 2), theirs)
    times = [best_seconds(work, check, lambda: shutil.rmtree(out)) for work in works]
    return Ratio("stepkeep copy / cp and sync", *times, 1)


def measure_model(best_seconds, folder, size):
    weights = dict(Gpt2(size).state_dict())
    run, plain = save_both_ways(folder, weights, [1, 2])

    def rounded():
        return {name: tensor.to(torch.bfloat16) for name, tensor in load_file(plain[1]).items()}

    def mean():
        left, right = map(load_file, plain)
        return {name: torch.add(left[name], right[name]).div_(2) for name in left}

    out = folder / "out"
    yield measure_read(best_seconds, "large tensors", run, plain[1], weights)
    yield measure_diff(best_seconds, "large tensors", run, plain)
    yield measure_load_weights(best_seconds, run, plain[1], weights)
    yield measure_export(
        best_seconds, "stepkeep export as bf16", ["export", run, "--dtype=bf16"], rounded, out
    )
    yield measure_export(best_seconds, "stepkeep average", ["average", run, 1, 2], mean, out)
    yield measure_copy(best_seconds, run, out)


def measure_small_tensors(best_seconds, folder, count):
    weights = {f"layer{number}.weight": torch.zeros(16, 16) for number in range(count)}
    run, plain = save_both_ways(folder, weights, [1, 2])
    yield measure_read(best_seconds, "small tensors", run, plain[1], weights)
    yield measure_diff(best_seconds, "small tensors", run, plain)


def time_reading_by_name(best_seconds, run, count):
    weights = {f"layer{number}.weight": np.full(4, number) for number in range(count)}
    with stepkeep.Checkpointer(run, quiet=True) as checkpoints:
        checkpoints.track(model=weights)
        checkpoints.save(1)

    def read():
        with stepkeep.Reader(run).open() as checkpoint:
            return [checkpoint.read("model", names=[name])[name][0] for name in weights]

    seconds = best_seconds(read, lambda found: require(found == list(range(count))))
    return {"tensors read by name": seconds}


def time_long_run(best_seconds, run, count):
    steps, weight = list(range(1, count + 1)), np.zeros(4)
    with stepkeep.Checkpointer(run, every_steps=1, quiet=True) as checkpoints:
        checkpoints.track(model={"weight": weight})
        checkpoints.on_train_begin()
        for step in steps:
            weight[:] = step
            checkpoints.on_step_end(step)
    out = run.with_name("mean")

    def check_mean(_):
        assert load_file(out / "model.safetensors")["weight"][0] == (count + 1) / 2
        shutil.rmtree(out)

    return {
        "checkpoints followed": best_seconds(
            lambda: [each.step for each in stepkeep.Reader(run).follow(after=0)],
            lambda found: require(found == steps),
        ),
        "checkpoints averaged": best_seconds(
            lambda: command("average", run, *steps, "--to", out), check_mean
        ),
        "checkpoints in stepkeep ls": best_seconds(
            lambda: command("ls", run), lambda found: require(len(found) == count)
        ),
        "checkpoints beside stepkeep show": best_seconds(
            lambda: command("show", run), lambda found: require(found["step"] == count)
        ),
    }


def measure(folder: Path, tiny: bool):
    """Yields one round's `Ratio` for each target."""
    best_seconds = partial(best_of, 1 if tiny else 3)
    yield from measure_model(best_seconds, folder / "model", SIZES["tiny"] if tiny else HALF_GPT2)
    shutil.rmtree(folder / "model")
    yield from measure_small_tensors(best_seconds, folder / "small", 10 if tiny else 12_000)
    for times_of, count in (time_reading_by_name, 200), (time_long_run, 20):
        counts = (1, 2) if tiny else (count, 10 * count)
        few, many = (times_of(best_seconds, folder / f"{times_of.__name__}{n}", n) for n in counts)
        for name in few:
            yield Ratio(f"10 times the {name}", many[name], few[name], 11)
