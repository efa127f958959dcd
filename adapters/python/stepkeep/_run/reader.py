"""Reads checkpoints with no model, no torch and no lock."""

from __future__ import annotations

import builtins
import json
import os
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from ctypes import byref, c_char_p, c_void_p
from typing import Any, Self

from .._binding import abi
from .._binding.bridge import Bridge
from .._binding.errors import InvalidUseError, raise_if
from .._codec import arguments
from .._codec.results import CheckpointInfo, read_info
from .._codec.saved import Framework, NewArrays, SavedItem
from .settings import StrPath


class Checkpoint:
    """An open checkpoint. One in a folder stays readable if it is pruned meanwhile. It is closed
    by `close`, by leaving a `with` block, or when it is dropped."""

    def __init__(self, handle: c_void_p, bridge: Bridge) -> None:
        self._handle, self._bridge = handle, bridge
        self._close = weakref.finalize(self, _close_checkpoint, handle, bridge)
        # Another thread may still be reading at exit.
        self._close.atexit = False  # type: ignore[misc]
        self._lock = threading.Lock()
        self.info: CheckpointInfo = read_info(json.loads(abi.checkpoint_info(handle)))
        self.path = self.info.path
        self.step: int = self.info.step or 0
        self.metrics = self.info.metrics
        self.items = self.info.items

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<stepkeep.Checkpoint of step {self.step} at {str(self.path)!r}>"

    def close(self) -> None:
        with self._lock:
            self._close()

    def read(
        self,
        item: str,
        *,
        names: Iterable[str] | None = None,
        framework: Framework | None = None,
        rank: int | None = None,
    ) -> Any:
        """The item as it was tracked, verified, with slices joined and ties restored. A module is a
        dict from name to tensor, and so is any item with `names`.

        Arrays are NumPy's if they were, or if torch is not installed, and else torch's.
        `framework` chooses one for all. NumPy gets bfloat16 as float32.
        `rank` chooses a part of an item that is saved per rank or per position.
        """
        if framework not in (None, "torch", "numpy"):
            raise InvalidUseError(f'framework is "torch" or "numpy", not {framework!r}')
        if isinstance(names, str):
            raise InvalidUseError(f"names is a list of names, such as [{names!r}]")
        options = arguments.options({"names": names, "rank": rank}, "options")
        saved = c_void_p()
        with self._lock:
            if not self._close.alive:
                raise InvalidUseError("the Checkpoint is closed")
            given = (self._handle, arguments.text(item, "the item"), options, byref(saved))
            self._bridge.call(abi.checkpoint_read, given, [])
            new = NewArrays(SavedItem(saved.value or 0, self._bridge), framework)
            return new.tree() if names is None else new.by_name()


def _close_checkpoint(handle: c_void_p, bridge: Bridge) -> None:
    abi.checkpoint_close(handle)
    bridge.close()


class Reader:
    """A run, for reading. It takes no lock and writes nothing, so it may run beside a trainer."""

    def __init__(self, path: StrPath) -> None:
        """`path` is a run folder, one checkpoint, a pointer file, or an s3:// address. It need not
        exist yet. Each call looks at it afresh."""
        self._path = os.fsdecode(arguments.text(path, "the path"))
        self._handle = c_void_p()
        self._lock = threading.RLock()
        raise_if(abi.reader_create(os.fsencode(self._path), byref(self._handle)))
        weakref.finalize(self, abi.reader_destroy, self._handle).atexit = False  # type: ignore[misc]

    def list(self) -> builtins.list[CheckpointInfo]:
        """The run's checkpoints, oldest first."""
        text = c_char_p()
        with self._lock:
            self._call(abi.reader_list, text).close()
            return [read_info(row) for row in json.loads(text.value or b"")]

    def open(self, which: arguments.Which = "latest") -> Checkpoint:
        """`which` is "latest", "best", a step or a tag. There is no fallback to another."""
        handle = c_void_p()
        return Checkpoint(handle, self._call(abi.reader_open, arguments.which(which), handle))

    def follow(
        self, *, after: int | None = None, timeout_seconds: float | None = None
    ) -> Iterator[Checkpoint]:
        """Each checkpoint that is committed from now on, until the run finishes or a wait times
        out. With `after`, those of later steps that are there already come first."""
        options = arguments.options({"after": after, "timeout_seconds": timeout_seconds}, "options")
        follower = Reader(self._path)  # Its waits must not hold up this one's calls.
        follower._call(abi.reader_follow, options).close()
        return iter(follower._next, None)

    def _next(self) -> Checkpoint | None:
        handle = c_void_p()
        bridge = self._call(abi.reader_next, handle)
        return Checkpoint(handle, bridge) if handle else None

    def _call(self, function: Callable[..., int | None], *given: object) -> Bridge:
        """Returns the bridge that carries Ctrl-C, which a checkpoint that was opened must keep."""
        bridge = Bridge()
        check = bridge.callback(bridge.check_interrupt, 1)
        with self._lock:
            raise_if(abi.reader_set_interrupt(self._handle, check, None))
            bridge.call(function, (self._handle, *given), [])
        return bridge
