"""Reads checkpoints with no model, no torch and no lock."""

from __future__ import annotations

import builtins
import json
import os
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from ctypes import byref, c_char_p, c_size_t, c_void_p
from typing import Any, Self

from .._binding import abi
from .._binding.bridge import Bridge
from .._binding.errors import InvalidUseError, raise_if
from .._codec import arguments
from .._codec.results import CheckpointInfo, read_info
from .._codec.saved import Framework, NewArrays, SavedItem
from .settings import StrPath


class Checkpoint:
    """An open checkpoint, as `Reader.open` and `Reader.follow` return it.

    It is closed by `close`, by leaving a `with` block, or when it is garbage collected.

    A checkpoint in a folder stays readable if the trainer prunes it meanwhile. That holds for as
    many files as a quarter of `ulimit -n`, and not on NFS if another host prunes. Otherwise, and in
    a bucket, `read` then raises `NotFoundError`.

    A forked process may use it, unless another thread was using it or its `Reader` at the fork.

    Attributes:
        step (int): The count of completed optimizer updates.
        path (pathlib.Path): The checkpoint's folder or address.
        metrics (dict[str, float]): The metrics recorded for this step.
        items (list[str]): The names of the saved items.
        info (CheckpointInfo): All that `Reader.list` says about it.
    """

    def __init__(self, handle: c_void_p, bridge: Bridge) -> None:
        self._handle, self._bridge = handle, bridge
        self._close = weakref.finalize(self, _close_checkpoint, handle, bridge)
        # Another thread may still be reading at exit.
        self._close.atexit = False  # type: ignore[misc]
        self._lock = threading.Lock()
        # By item and rank. They spare later reads by name the item's value, which may be large.
        self._references: dict[tuple[bytes, str], dict[str, Any]] = {}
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
        """Closes the checkpoint's files. What `read` has returned stays valid."""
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
        """Reads one item into new arrays, and verifies what it returns.

        ```python
        weights = checkpoint.read("model")  # A state dict.
        bias = checkpoint.read("model", names=["fc.bias"])["fc.bias"]
        moments = checkpoint.read("optimizer")["state"]["fc.bias"]
        ```

        Sharded tensors come back whole, whatever number of ranks saved them. Tied tensors come
        back as one object.

        Args:
            item: The name under which it was tracked.
            names: The tensors to read. `None` reads the whole item. Little more than their own
                bytes is read, except in an export or another checkpoint without chunk digests,
                where their whole file is read to verify it.
            framework: `"torch"` or `"numpy"`, for all arrays. `None` gives NumPy arrays for what
                was saved from NumPy or if torch is not installed, and otherwise torch tensors.
                NumPy gets bfloat16 as float32, and float8 only once `ml_dtypes` is imported.
            rank: Whose state to read where the ranks differ, or which position's of an item
                that is saved `per_position`. `None` means rank 0's. It is required if there
                are several parts and the item is a model or is saved per position.

        Returns:
            The item as it was tracked. A module is a dict from name to tensor, and so is any item
                when `names` is given. An optimizer's state is keyed by parameter name. A single
                array comes as `{"value": array}`.

        Raises:
            NotFoundError: There is no such item or tensor. The message lists those that exist. Or
                the checkpoint has been pruned.
            InvalidUseError: The checkpoint is closed, an argument is bad, or `rank` is needed.
            Error: The checkpoint is damaged, as with `ChecksumMismatchError`.
        """
        if framework not in (None, "torch", "numpy"):
            raise InvalidUseError(f'framework is "torch" or "numpy", not {framework!r}')
        if isinstance(names, str):
            raise InvalidUseError(f"names is a list of names, such as [{names!r}]")
        options = {"names": names, "rank": rank}
        with self._lock:
            if not self._close.alive:
                raise InvalidUseError("the Checkpoint is closed; read inside its `with` block")
            key = (arguments.text(item, "the item"), repr(rank))
            references = None if names is None else self._references.get(key)
            text = arguments.options(options | {"with_value": references is None}, "options")
            pointer = c_void_p()
            self._bridge.call(abi.checkpoint_read, (self._handle, key[0], text, byref(pointer)), [])
            saved = SavedItem(pointer.value or 0, self._bridge)
            new = NewArrays(saved, framework, self._read_many)
            if names is None:
                return new.tree()
            if references is None:
                references = self._references[key] = saved.references()
            return new.by_name(references)

    def _read_many(self, addresses: dict[int, int]) -> None:
        count = len(addresses)
        indices, places = (c_size_t * count)(*addresses), (c_void_p * count)(*addresses.values())
        self._bridge.call(abi.checkpoint_read_into, (self._handle, count, indices, places), [])


def _close_checkpoint(handle: c_void_p, bridge: Bridge) -> None:
    abi.checkpoint_close(handle)
    bridge.close()


class Reader:
    """Reads a run's checkpoints, for evaluation, analysis or conversion.

    It needs no model and no torch. It takes no lock and writes nothing, so you can use it while
    the run is training.

    ```python
    with stepkeep.Reader("runs/lm").open("best") as checkpoint:
        model.load_state_dict(checkpoint.read("model"))
    ```

    Args:
        path: A run folder, one checkpoint, a pointer file, or an `s3://` address. It need not
            exist yet, as each call looks at it again.
    """

    def __init__(self, path: StrPath) -> None:
        self._path = os.fsdecode(arguments.text(path, "the path"))
        self._handle = c_void_p()
        self._lock = threading.RLock()
        raise_if(abi.reader_create(os.fsencode(self._path), byref(self._handle)))
        weakref.finalize(self, abi.reader_destroy, self._handle).atexit = False  # type: ignore[misc]

    def list(self) -> builtins.list[CheckpointInfo]:
        """Lists the run's checkpoints. It reads no tensors.

        Returns:
            The checkpoints, oldest first, and then those that are set aside.
        """
        text = c_char_p()
        with self._lock:
            self._call(abi.reader_list, text).close()
            return [read_info(row) for row in json.loads(text.value or b"")]

    def open(self, which: arguments.Which = "latest") -> Checkpoint:
        """Opens one checkpoint. Unlike a resume, it never falls back past a damaged one.

        Args:
            which: `"latest"`, `"best"`, a step or a tag. `"best"` ranks by the `best_metric` that
                the run was saved with.

        Returns:
            The open checkpoint, for use in a `with` block.

        Raises:
            NotFoundError: There is no such checkpoint.
            NewerFormatError: A later release of stepkeep wrote it.
            Error: Its manifest is damaged. Damage to its tensors is found by `Checkpoint.read`.
        """
        handle = c_void_p()
        return Checkpoint(handle, self._call(abi.reader_open, arguments.which(which), handle))

    def follow(
        self, *, after: int | None = None, timeout_seconds: float | None = None
    ) -> Iterator[Checkpoint]:
        """Waits for each new checkpoint of a run, and ends when the run finishes.

        ```python
        for checkpoint in stepkeep.Reader("runs/lm").follow():
            model.load_state_dict(checkpoint.read("model"))
            print(checkpoint.step, evaluate(model))
        ```

        The run need not exist yet. It has finished when the trainer reaches `on_train_end`, unless
        a signal or `stop_after_seconds` stopped it. So the loop waits through a preemption or a
        crash, and goes on when the job is restarted.

        Args:
            after: Start with the existing checkpoints whose step is greater than this, as a
                restarted evaluator would. `None` gives only those that are committed after this
                call.
            timeout_seconds: End the loop, without an error, when no new checkpoint has come for
                this long. `None` waits without a limit. Set it if the trainer calls no hooks, or
                its file system has no locks, as the end of the run is then not recorded.

        Returns:
            An iterator over the checkpoints, oldest first. One that is pruned before its turn is
                left out. From a mirror that has fallen behind, the steps may come out of order.
                For one whose manifest is damaged, or a last one that is gone, `next` raises the
                error once. The iterator then goes on with the following checkpoint.
        """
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
        check, user = bridge.daemon_safe_interrupt()
        with self._lock:
            raise_if(abi.reader_set_interrupt(self._handle, check, user))
            bridge.call(function, (self._handle, *given), [])
        return bridge
