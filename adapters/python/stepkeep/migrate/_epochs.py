"""How many epochs an old checkpoint has completed."""

import math
import re
from collections.abc import Iterator
from numbers import Real
from typing import Any

import torch

from .. import InvalidUseError
from ._old import OldCheckpoint

# Only a plural is a count: `last_completed_epoch` may be an index from 0.
_SAYS_COMPLETED = re.compile(r"(?=.*epochs).*(done|completed|finished|trained)", re.IGNORECASE)
# Such as `max_epochs`, `steps_per_epoch` and `epoch_loss`.
_NO_POSITION = re.compile(r"best|max|total|warm|per_|every|loss|acc|time|size|len", re.IGNORECASE)
_CONFIG = re.compile(r"conf|cfg|arg|opt|param|setting|flags|sched", re.IGNORECASE)


def set_completed_epochs(history: list[tuple[int, OldCheckpoint]], given: int | None) -> None:
    """`given` is the user's word for the last. A script that records epoch 3 may count from 0 or
    from 1, and may have saved in that epoch or after it. So such a number is never taken as it is."""
    if given is None:
        for step, old in reversed(history):
            old.epoch = _completed_by(old, step)
        return
    # A script counts in the same way in all its checkpoints.
    last = history[-1][1]
    newest = _recorded_in(last)
    for _, old in history[:-1]:
        recorded = _recorded_in(old)
        if key := next((key for key in newest if key in recorded), None):
            old.epoch = max(0, given + recorded[key] - newest[key])
    last.epoch = given


def _completed_by(old: OldCheckpoint, step: int) -> int:
    if old.epoch is not None:
        return old.epoch
    recorded = _recorded_in(old)
    if not recorded or step == 0:
        return 0
    counts = {number for key, number in recorded.items() if _SAYS_COMPLETED.search(key)}
    if len(counts) == 1:
        return counts.pop()
    key, number = next(iter(recorded.items()))
    raise InvalidUseError(
        f"{old.folder} has {key} = {number}, which does not show how many epochs are complete. "
        f"Give that count as --epoch: {number + 1} if the script counted from 0 and saved at an "
        f"epoch's end, or {number} if it saved the epoch to go on with"
    )


def _recorded_in(old: OldCheckpoint) -> dict[str, int]:
    """The numbers that may tell its epoch, the most likely first."""
    found = dict(old.epoch_fields)
    for fields in (*(record.unread() for record in old.records), old.progress):
        found |= dict(_epoch_fields(fields))
    numbers = {key: each for key, each in found.items() if _is_number(each)}
    recorded = {key: int(numbers[key]) for key in sorted(numbers, key=len)}
    if named := re.search(r"epoch[-_=]?(\d+)", old.folder.name, re.IGNORECASE):
        recorded["its name's epoch"] = int(named[1])
    return recorded


def _epoch_fields(fields: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """The fields named for epochs, also one level down, where scripts keep a dict of counters."""
    for key, value in fields.items() if isinstance(fields, dict) else ():
        name = str(key)
        if isinstance(value, dict):
            if not prefix and not _CONFIG.search(name) and "last_epoch" not in value:
                yield from _epoch_fields(value, f"{name}.")
        elif "epoch" in name.lower() and not _NO_POSITION.search(name):
            yield prefix + name, value


def _is_number(value: Any) -> bool:
    if isinstance(value, torch.Tensor) and value.numel() == 1:
        value = value.item()
    return isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)
