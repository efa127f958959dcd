"""What a Checkpointer's calls return."""

import json
import os
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from .._binding import abi
from .._binding.paths import as_path
from .tree import decode


@dataclass(frozen=True)
class Start:
    """Where training stands."""

    step: int
    """The next update is `step + 1`."""
    epoch: int
    """The count of completed epochs."""
    path: Path | None
    """The checkpoint restored, or None on a fresh start."""
    progress: Any
    metadata: Any
    left_behind: list[str] = field(default_factory=list)
    """The items of each rank's own that another count of ranks did not get back."""


@dataclass(frozen=True)
class Control:
    """A hook's answer. It is true if `stop` is."""

    stop: bool
    """The step is durable: leave the loop, and call `on_train_end`."""

    def __bool__(self) -> bool:
        return self.stop


@dataclass(frozen=True)
class LoadReport:
    """What a partial load left."""

    missing: list[str]
    """Live tensors that kept their values."""
    unused: list[str]
    """Saved tensors that went nowhere."""


@dataclass(frozen=True)
class CheckpointInfo:
    """One checkpoint, as its manifest describes it."""

    path: Path
    step: int | None
    """None if the manifest is damaged."""
    generation: int
    tag: str | None
    created_at: str | None
    """ISO 8601, in UTC."""
    bytes: int
    metrics: dict[str, float]
    items: list[str]
    unhealthy: str | None
    """Why it is unhealthy."""
    damage: str | None
    """What is wrong with its manifest. `verify` looks deeper."""
    latest: bool
    best: bool
    set_aside: bool


def read_start(start: abi.Start) -> Start:
    path = as_path(os.fsdecode(start.path)) if start.path else None
    progress, metadata = decode(json.loads(start.progress)), decode(json.loads(start.metadata))
    return Start(start.step, start.epoch, path, progress, metadata, json.loads(start.left_behind))


def read_info(row: dict[str, Any]) -> CheckpointInfo:
    known = {each.name: row[each.name] for each in fields(CheckpointInfo)}
    known["path"] = as_path(row["path"])
    known["metrics"] = {name: decode(value) for name, value in row["metrics"].items()}
    return CheckpointInfo(**known)
