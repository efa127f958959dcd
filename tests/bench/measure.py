"""One round's measurements. Each returns figures by name, in seconds or bytes."""

import os
import time
from contextlib import closing
from statistics import median
from types import SimpleNamespace

import torch
from contenders import Stepkeep, StepkeepPython, StepkeepSync
from machine import bytes_read, drop_from_cache, peak_memory, reset_peak_memory, timed, warm_memory

import stepkeep

LOOP_STEPS = 4
GPU_LOOP_STEPS = 10  # Enough for the writing to end within them, on a local disk.


def update(work, contender):
    """A step without an update leaves gradients, which stepkeep would save as well."""
    contender.before_update()
    work.update()


def train(work, contender, steps, save_first=False):
    for step in range(steps):
        work.backward()
        update(work, contender)
        contender.end_step(save_first and step == 0)
    work.synchronize()


def settle(work):
    """Gives every contender the same start, and returns the resident bytes."""
    work.synchronize()
    os.sync()
    # A virtual machine hands free pages back to its host, and touching those again is slow. Without
    # this, a contender's time would depend on what happened to be freed just before.
    warm_memory(2 * work.bytes).close()
    return reset_peak_memory()


def measure_save(work, contender, overlapping):
    update(work, contender)
    settle(work)
    began = time.process_time()
    stall = timed(contender.end_step, True)
    meanwhile = 0
    if overlapping:
        meanwhile = timed(work.backward)
        stall += timed(contender.before_update)
    figures = {"stall": stall, "durable": stall + meanwhile + timed(contender.wait)}
    return figures if overlapping else figures | {"processor": time.process_time() - began}


def measure_restore(work, contender):
    probes = [tensor.view(-1)[-1:] for tensor in work.state.values()]
    expected = torch.cat(probes)
    for probe in probes:
        probe.fill_(7)
    drop_from_cache(contender.root)
    resident = settle(work)
    seconds = timed(contender.restore)
    assert torch.equal(torch.cat(probes), expected), f"{contender.name} restored other values"
    return {"restore": seconds, "restore memory": peak_memory() - resident}


def measure_contender(kind, work, folder):
    resident = reset_peak_memory()
    with closing(kind(work, folder)) as contender:
        update(work, contender)
        contender.end_step(False)
        if kind.warms_up:
            work.backward()  # Training runs for a moment.
        figures = measure_save(work, contender, overlapping=False)
        figures["save memory"] = peak_memory() - resident
        if kind.warms_up:
            figures["first stall"] = figures["stall"]
            for file in folder.glob(
                "*/**/*"
            ):  # The others find no earlier save on the disk either.
                if file.is_file():
                    file.unlink()
            del figures["processor"]
            figures |= measure_save(work, contender, kind.overlaps)
        if kind is StepkeepPython:
            figures["state_dict"] = timed(work.model.state_dict) + timed(work.optimizer.state_dict)
        figures |= measure_restore(work, contender)
    return figures


def measure_early_save(kind, work, folder):
    """A save at the first step, which has had no time to prepare."""
    settle(work)
    with closing(kind(work, folder)) as contender:
        contender.before_update()
        stall = timed(contender.end_step, True)
        contender.wait()
    return {"early stall": stall}


def measure_partial_read(folder):
    """The bytes that a Reader reads for a tensor of 8 MiB, as a share of that tensor's."""
    state = {str(i): torch.rand(2 << 20) for i in range(64)}
    with closing(stepkeep.Checkpointer(folder, quiet=True)) as checkpoints:
        checkpoints.track(model=state)
        checkpoints.save(1)
    before = bytes_read()
    with stepkeep.Reader(folder).open() as checkpoint:
        tensor = checkpoint.read("model", names=["40"])["40"]
    share = (bytes_read() - before) / tensor.nbytes
    assert torch.equal(tensor, state["40"])
    return share


def measure_loop(kind, work, folder):
    """The seconds that a save adds to a few steps. Plain steps are timed before and after, as a
    machine's speed drifts."""

    def loop(save):
        settle(work)
        return timed(train, work, contender, LOOP_STEPS, save) + timed(contender.wait)

    with closing(kind(work, folder)) as contender:
        train(work, contender, 1, save_first=True)  # A first save costs more.
        contender.wait()
        before, saving, after = loop(False), loop(True), loop(False)
    return {"added": saving - (before + after) / 2}


def measure_gpu_loop(kind, work, folder):
    """How much later a GPU ends a loop because of a save in it, and under `overlap` also the next
    update. The wait for the disk after the loop does not count, since training would go on."""

    def delay(steps):
        train(work, contender, 2)  # An idle GPU lowers its clock.
        plain = timed(train, work, contender, steps)
        saving = timed(train, work, contender, steps, True)
        contender.wait()
        return saving - plain

    lengths = {"added": GPU_LOOP_STEPS} | ({"delay": 2} if kind.overlaps else {})
    with closing(kind(work, folder)) as contender:
        train(work, contender, 2, save_first=True)  # A first save costs more.
        contender.wait()
        return {figure: median(delay(steps) for _ in range(3)) for figure, steps in lengths.items()}


def synthetic(count, elements):
    block = torch.rand(elements)
    return SimpleNamespace(parameters={str(i): block.clone() for i in range(count)}, moments={})


def measure_idle_step(folder):
    triggers = {"every_seconds": "9d", "signals": "SIGUSR1", "stop_after_seconds": "9d"}
    with closing(Stepkeep(synthetic(1, 1), folder, **triggers)) as contender:
        return contender.idle_step_seconds()


def measure_round_trip(folder, count, elements):
    """The seconds to save durably, and then restore, `count` tensors of so many floats."""
    with closing(StepkeepSync(synthetic(count, elements), folder)) as contender:
        os.sync()
        return timed(contender.end_step, True) + timed(contender.restore)
