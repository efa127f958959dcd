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
}


@dataclass(frozen=True)
class Event:
    """Something that the caller should be able to know. `str(event)` is a line for a log."""

    kind: Kind
    step: int | None
    path: Path | None
    message: str
    """The reason or the cause, where there is one."""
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
