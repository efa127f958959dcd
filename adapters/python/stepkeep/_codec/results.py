"""What a Checkpointer's calls return."""

import json
import os
from collections.abc import Iterator
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from .._binding import abi
from .._binding.paths import as_path
from .tree import decode


@dataclass(frozen=True)
class Start:
    """Where a run stands after `on_train_begin`, `restore` or `rollback`.

    Attributes:
        step: The count of completed optimizer updates, so 0 in a new run. The next is `step + 1`.
        epoch: The count of completed epochs, so a loop goes on with `range(start.epoch, epochs)`.
        path: The checkpoint that was loaded, or `None` in a new run.
        progress: What `set_progress` had been given at that save, or `None`.
        metadata: The metadata of that save, or `None`.
        left_behind: The `per_rank` items that were not restored, because the number of ranks has
            changed.
        changed_options: A sentence for each option that the program has changed since that save,
            and that now applies.
    """

    step: int
    epoch: int
    path: Path | None
    progress: Any
    metadata: Any
    left_behind: list[str] = field(default_factory=list)
    changed_options: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Control:
    """A hook's answer to the loop. It is true if `stop` is.

    Attributes:
        stop: Whether to leave the loop now and call `on_train_end`, as the `with` block does. If
            the Checkpointer asks for the stop, the step is already saved.
    """

    stop: bool

    def __bool__(self) -> bool:
        return self.stop


@dataclass(frozen=True)
class LoadReport:
    """What `Checkpointer.load_weights` did not load.

    It unpacks as the result of torch's `load_state_dict` does: `missing, unused = report`.

    Attributes:
        missing: The names of the item's tensors that were not loaded, and so kept their values.
        unused: The names of the saved tensors that were not used, after `rename`.
    """

    missing: list[str]
    unused: list[str]

    @property
    def missing_keys(self) -> list[str]:
        """torch's name for `missing`."""
        return self.missing

    @property
    def unexpected_keys(self) -> list[str]:
        """torch's name for `unused`."""
        return self.unused

    def __iter__(self) -> Iterator[list[str]]:
        return iter((self.missing, self.unused))


@dataclass(frozen=True)
class CheckpointInfo:
    """One checkpoint, as `Checkpointer.list` and `Reader.list` describe it.

    Attributes:
        path: Its folder or address.
        step: The count of completed optimizer updates, or `None` if its manifest is damaged.
        generation: A number that rises when the run is rolled back or started over. Checkpoints
            are ordered by generation, and then by step.
        tag: The tag that `save` was given, or `None`.
        created_at: When it was saved, in ISO 8601 and UTC.
        bytes: The size of its files.
        metrics: The metrics recorded for its step.
        items: The names of the saved items.
        unhealthy: Where it holds NaN or infinity, or `None` if it is healthy.
        damage: What is wrong with its manifest, or `None`. `Checkpointer.verify` checks the other
            files too.
        latest: Whether it is the run's newest healthy checkpoint.
        best: Whether it is the best by `best_metric`.
        set_aside: Whether a rollback or a fallback has taken it out of the run.
        shed: Whether it has shed its training state, so that it serves only for its weights.
    """

    path: Path
    step: int | None
    generation: int
    tag: str | None
    created_at: str | None
    bytes: int
    metrics: dict[str, float]
    items: list[str]
    unhealthy: str | None
    damage: str | None
    latest: bool
    best: bool
    set_aside: bool
    shed: bool


def read_start(start: abi.Start) -> Start:
    path = as_path(os.fsdecode(start.path)) if start.path else None
    progress, metadata = decode(json.loads(start.progress)), decode(json.loads(start.metadata))
    left_behind, changed = json.loads(start.left_behind), json.loads(start.changed_options)
    return Start(start.step, start.epoch, path, progress, metadata, left_behind, changed)


def read_info(row: dict[str, Any]) -> CheckpointInfo:
    known = {each.name: row[each.name] for each in fields(CheckpointInfo)}
    known["path"] = as_path(row["path"])
    known["metrics"] = {name: decode(value) for name, value in row["metrics"].items()}
    return CheckpointInfo(**known)
