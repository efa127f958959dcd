"""What a save costs beside frozen weights, and what shedding and exports add to one."""

import os
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median

import torch
from machine import make_durable, timed
from ratio import Ratio
from torch import nn

import stepkeep

LAYERS = 64


class Adapted(nn.Module):
    """Frozen layers, and a small trainable one beside each."""

    def __init__(self, frozen_bytes: int, trainable_bytes: int, fill=torch.rand) -> None:
        super().__init__()
        self.base = nn.ParameterList(fill(frozen_bytes // 4 // LAYERS) for _ in range(LAYERS))
        self.base.requires_grad_(False)
        self.adapter = nn.ParameterList(
            torch.rand(trainable_bytes // 4 // LAYERS) for _ in range(LAYERS)
        )

    @torch.no_grad()
    def update(self) -> None:
        for each in self.adapter:
            each += 1


def disk_bytes(folder: Path) -> int:
    """A file with several names counts once."""
    files = {facts.st_ino: facts.st_size for facts in map(Path.stat, folder.rglob("*"))}
    return sum(files.values())


def saves(folder: Path, model: Adapted, count: int, **settings) -> Iterator[tuple[float, float]]:
    """Yields each save's stall, and its time until durable."""
    with stepkeep.Checkpointer(folder, every_steps=1, quiet=True, **settings) as checkpoints:
        checkpoints.track(model=model)
        checkpoints.on_train_begin()
        for step in range(1, count + 1):
            model.update()
            os.sync()
            stall = timed(checkpoints.on_step_end, step)
            yield stall, stall + timed(checkpoints.wait)
        expected = model.adapter[-1].detach().clone()
        model.update()
        checkpoints.restore()
        assert torch.equal(model.adapter[-1], expected)


def later_stall(folder: Path, model: Adapted, **settings) -> float:
    return median(stall for stall, _ in list(saves(folder, model, 6, **settings))[1:])


def torch_save_seconds(folder: Path, model: Adapted) -> float:
    seconds = []
    for number in range(5):
        began = time.perf_counter()
        trainable = {name: each for name, each in model.named_parameters() if each.requires_grad}
        torch.save(trainable, folder / f"{number}.pt")
        seconds.append(time.perf_counter() - began)
    make_durable(folder)
    return median(seconds)


def measure(folder: Path, tiny: bool) -> Iterator[Ratio]:
    frozen, trainable = (2_000_000, 130_000) if tiny else (1_000_000_000, 13_000_000)
    model = Adapted(frozen, trainable)
    sizes, durable = zip(
        *((disk_bytes(folder / "all"), seconds) for _, seconds in saves(folder / "all", model, 4)),
        strict=True,
    )
    yield Ratio(
        "Disk added beside a frozen backbone / what changed", sizes[2] - sizes[1], trainable, 2
    )
    yield Ratio("Until durable, with shared files / without", durable[3], durable[1], 1.1)

    peer = torch_save_seconds(folder, model)
    stall = later_stall(folder / "trainable", model, trainable_only=True)
    yield Ratio("Stall, `trainable_only` beside 1 GB / `torch.save`", stall, peer, 1)
    # Pages that are never written take no memory.
    large = Adapted(10 * frozen, trainable, torch.zeros if tiny else torch.empty)
    stall = later_stall(folder / "large", large, trainable_only=True)
    yield Ratio("The same beside 10 GB", stall, peer, 1)

    model = Adapted(0, frozen // 10)
    plain = later_stall(folder / "plain", model)
    exporting = later_stall(folder / "exporting", model, export="bf16", export_every_steps=1)
    yield Ratio("Stall, with `export_every_steps` / without", exporting, plain, 1.1)
