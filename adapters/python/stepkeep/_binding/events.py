"""What the library reports, and the listener that hands it to `logging`."""

import logging
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from . import abi
from .paths import as_path

logger = logging.getLogger("stepkeep")

Kind = Literal[
    "started",
    "committed",
    "skipped",
    "failed",
    "pruned",
    "fell_back",
    "set_aside",
    "restored",
    "exported",
    "warning",
    "uploaded",
    "upload_failed",
    "downloaded",
    "saved_locally",
    "shed",
]

# In the order of the C interface's numbers.
LEVELS: dict[Kind, int] = {
    "started": logging.DEBUG,
    "committed": logging.INFO,
    "skipped": logging.WARNING,
    "failed": logging.ERROR,
    "pruned": logging.INFO,
    "fell_back": logging.WARNING,
    "set_aside": logging.WARNING,
    "restored": logging.INFO,
    "exported": logging.INFO,
    "warning": logging.WARNING,
    "uploaded": logging.INFO,
    "upload_failed": logging.ERROR,
    "downloaded": logging.INFO,
    "saved_locally": logging.DEBUG,
    "shed": logging.INFO,
}


@dataclass(frozen=True)
class Event:
    """Something that has happened, as a listener from `Checkpointer.add_listener` gets it.

    `str(event)` is a line for a log. Unless `quiet` is set, events also go to the logger
    `stepkeep`, at the levels below. Warnings and errors show without any set-up, and
    `logging.basicConfig(level=logging.INFO)` adds each commit and restore. Ranks other than 0 log
    only errors.

    | Kind            | Level   | Meaning                                                         |
    | --------------- | ------- | --------------------------------------------------------------- |
    | `started`       | DEBUG   | A save has begun.                                               |
    | `committed`     | INFO    | A checkpoint is on stable storage.                              |
    | `skipped`       | WARNING | A save or an export was not made. `message` says why.           |
    | `failed`        | ERROR   | A save or its clean-up failed. The error is also raised.        |
    | `pruned`        | INFO    | Retention has deleted a checkpoint.                             |
    | `fell_back`     | WARNING | A resume could not use this checkpoint, and tries an older one. |
    | `set_aside`     | WARNING | A checkpoint was moved out of the run, to `path`.               |
    | `restored`      | INFO    | This checkpoint was loaded.                                     |
    | `exported`      | INFO    | An export is on stable storage.                                 |
    | `warning`       | WARNING | Something else needs your attention. See `message`.             |
    | `uploaded`      | INFO    | The mirror has this checkpoint.                                 |
    | `upload_failed` | ERROR   | The mirror is behind until a later upload. Nothing is raised.   |
    | `downloaded`    | INFO    | A checkpoint was fetched from the mirror.                       |
    | `saved_locally` | DEBUG   | A save to `local_dir` is complete.                              |
    | `shed`          | INFO    | A checkpoint has shed its training state.                       |

    Attributes:
        kind: One of the kinds above.
        step: The step that it is about, or `None`.
        path: The checkpoint or export that it is about, or `None`.
        message: The reason or the cause, or `""`.
        bytes: The size, for `committed`, `exported`, `uploaded`, `downloaded` and `saved_locally`.
        seconds: How long it took, for the same kinds.
    """

    kind: Kind
    step: int | None
    path: Path | None
    message: str
    bytes: int
    seconds: float
    _line: str = field(default="", repr=False, compare=False)

    def __str__(self) -> str:
        return self._line


def read_event(address: int) -> Event:
    event = abi.Event.from_address(address)
    return Event(
        list(LEVELS)[event.kind],
        event.step if event.step >= 0 else None,
        as_path(os.fsdecode(event.path)) if event.path else None,
        event.message.decode(errors="backslashreplace"),
        event.bytes,
        event.seconds,
        event.line.decode(errors="backslashreplace"),
    )


def log_event(event: Event) -> None:
    # Until logging is set up, it shows the text alone.
    logger.log(LEVELS[event.kind], "checkpoints: %s", event)
