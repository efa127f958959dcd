"""An old checkpoint, in terms that all sources share."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from .._old_files.files import Record

_STATE_FILES = {".pt", ".pth", ".bin", ".pkl", ".ckpt", ".safetensors", ".distcp"}


@dataclass
class OldCheckpoint:
    folder: Path
    steps: tuple[int, ...]  # Each count of updates that the files allow. Empty if they allow any.
    weights: Callable[[], dict[str, Any]]  # Lazy, so that a run's models are not all in memory.
    optimizer: dict[str, Any] | None
    scheduler: dict[str, Any] | None = None
    generators: dict[str, Any] = field(default_factory=dict)  # python, numpy, torch and cuda.
    named_generators: dict[str, Any] | None = None
    contract: Any = None
    metadata: dict[str, Any] = field(default_factory=dict)
    progress: Any = None
    files: dict[str, Path] = field(default_factory=dict)  # By their place in the new checkpoint.
    notes: list[str] = field(default_factory=list)  # What cannot be carried over.
    # Their unread fields become items, or progress.
    records: list[Record] = field(default_factory=list)
    named_by_caller: bool = False
    epoch: int | None = None  # The count of completed epochs, if the layout tells it.
    epoch_fields: dict[str, Any] = field(default_factory=dict)  # Read, but open to two readings.
    metrics: dict[str, float] = field(default_factory=dict)
    items: dict[str, Any] = field(default_factory=dict)  # Further ones, or in place of those above.
    other_ranks: list["OldCheckpoint"] = field(default_factory=list)  # Only their state is used.
    is_by_position: bool = False  # Each rank has a part of the model under the same names.
    other_files: list[Path] = field(default_factory=list)  # The files that nothing has read.
    is_step_a_guess: bool = False
    is_for_trainer: bool = False  # Its items are those that a trainer's adapter tracks.
    pointer: str = "none"  # The setting `pointer` that the routine's replacement uses.

    def state_files(self) -> list[str]:
        """The files among `other_files` that training may need."""
        paths = (path for each in self.other_files for path in (each, *each.rglob("*")))
        return [str(path) for path in paths if path.suffix in _STATE_FILES and path.is_file()]


def generators_in(record: Record, **keys: str) -> dict[str, Any]:
    states = {kind: record.get(key) for kind, key in keys.items()}
    return {kind: state for kind, state in states.items() if state is not None}


def others_in(folder: Path, *carried: str) -> list[Path]:
    return sorted(path for path in folder.iterdir() if path.name not in carried)


def updates_counted_by(optimizer: dict[str, Any] | None) -> int | None:
    states = (optimizer or {}).get("state")
    if not isinstance(states, dict):
        return None
    counts = (state.get("step") for state in states.values() if isinstance(state, dict))
    return max((int(count) for count in counts if count is not None), default=None)
