"""A DataLoader that resumes in mid-epoch."""

import inspect
import warnings
from collections.abc import Iterator, Mapping, Sized
from functools import partial
from itertools import islice
from typing import Any, TypedDict, TypeVar

from torch.utils.data import DataLoader, IterableDataset

from .._binding.errors import InvalidUseError, StateMismatchError
from . import _randomness
from ._order import Order
from ._workers import iterate, start_worker

__all__ = ["ResumableLoader"]

T = TypeVar("T")

_ARGUMENTS = inspect.signature(DataLoader.__init__).parameters.keys() - {"self", "shuffle"}


class _Position(TypedDict):
    """How far a pass over the data has come."""

    start: dict[str, Any]  # All generators, as they were before the pass drew from them.
    consumed: int
    checksum: int  # Of the indices consumed.


class ResumableLoader(DataLoader[T]):
    """Stands in for `loader`. Once tracked, it resumes with the batches that its epoch had left.

    A batch counts as used when the loop has it, however far the workers have fetched ahead. Used
    batches are not loaded again, except from an IterableDataset or with `replay`, which is for
    datasets that keep state in their workers. `changes` override the arguments of `loader`, which
    stays at hand as an attribute, for a peek or an evaluation that is not to count.
    """

    def __init__(self, loader: DataLoader[T], *, replay: bool = False, **changes: Any) -> None:
        if getattr(type(loader), "__iter__", None) is not DataLoader.__iter__:
            raise InvalidUseError(
                "ResumableLoader needs a DataLoader that keeps torch's own __iter__, "
                f"but got {type(loader).__name__}"
            )
        super().__init__(**_arguments_of(loader) | changes)
        if self.num_workers > 0 and not getattr(self, "in_order", True):
            raise InvalidUseError("with in_order=False, the order never repeats and cannot resume")
        self.loader = loader
        self.replay = replay
        self._is_stream = isinstance(self.dataset, IterableDataset)
        self._passes = 0  # Those begun.
        self._position: _Position | None = None
        self._is_restored = False
        self._in_resumed_pass = False
        self._current: object = None  # Stands for the iteration that `_position` follows.
        self._persistent: tuple[DataLoader[T], Order] | None = None

    def end_epoch(self) -> None:
        """Gives up the rest of the pass, for a loop that ends its epochs without exhausting it."""
        self._position = None
        self._is_restored = self._in_resumed_pass = False

    def state_dict(self) -> dict[str, Any]:
        return {
            "layout": self._layout(),
            "passes": self._passes,
            "position": self._position,
            "generators": _randomness.own_states(self),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._check_state(state)
        self._passes, self._position = state["passes"], state["position"]
        self._is_restored = self._position is not None
        self._in_resumed_pass = False
        self._current = self._persistent = None
        _randomness.set_own_states(self, state["generators"])

    # torch annotates its private iterator class here.
    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        if self._is_restored and self._position is not None:
            number, position = self._passes - 1, self._position
            batches = self._catch_up(number, position)
        else:
            if self._in_resumed_pass:
                _warn_of_other_pass("started afresh before its resumed epoch had ended")
            number = self._passes
            position = _Position(start=_randomness.all_states(self), consumed=0, checksum=0)
            batches, _ = self._begin(number, skip=0)
        self._in_resumed_pass, self._is_restored = self._is_restored, False
        current = self._current = object()
        for consumed, (batch, checksum) in enumerate(batches, position["consumed"] + 1):
            self._passes = max(self._passes, number + 1)
            self._position = _Position(
                start=position["start"], consumed=consumed, checksum=checksum
            )
            yield batch
            if self._current is not current:
                _warn_of_other_pass("was iterated or restored inside a loop over it")
                self._current = current
        if not self._is_restored:
            self.end_epoch()

    def _check_state(self, state: Mapping[str, Any]) -> None:
        if not isinstance(state, Mapping) or state.keys() != self.state_dict().keys():
            raise StateMismatchError("a ResumableLoader is live, but something else was saved")
        if state["position"] is not None and state["layout"] != self._layout():
            raise StateMismatchError(
                f"the loader was saved in mid-epoch with {state['layout']}, but now has "
                f"{self._layout()}; skip its item to start the epoch afresh"
            )

    def _layout(self) -> dict[str, int | None]:
        """What must be equal for a count of batches to mean the same examples."""
        if self._is_stream:
            return {"batch_size": self.batch_size, "num_workers": self.num_workers}
        examples = len(self.dataset) if isinstance(self.dataset, Sized) else None
        return {"batch_size": self.batch_size, "examples": examples}

    def _catch_up(self, number: int, position: _Position) -> Iterator[tuple[Any, int]]:
        """Passes over the used batches, and leaves every generator as it was."""
        skip = 0 if self.replay or self._is_stream else position["consumed"]
        live = _randomness.all_states(self)
        try:
            _randomness.set_all_states(self, position["start"])
            batches, order = self._begin(number, skip)
            order.skip_used()
            reloaded = sum(1 for _ in islice(batches, position["consumed"] - skip))
        finally:
            _randomness.set_all_states(self, live)
        if skip + reloaded < position["consumed"] or order.checksum != position["checksum"]:
            warnings.warn(
                "the loader did not repeat the start of its epoch, so this epoch will miss or "
                "repeat examples: its order depends on something that is not in the checkpoint",
                stacklevel=3,
            )
        return batches

    def _begin(self, number: int, skip: int) -> tuple[Iterator[tuple[Any, int]], Order]:
        """Starts pass `number`, whose batches each come with the checksum so far."""
        seed = _randomness.seed_of_pass(self.generator, number)
        feed, order = self._persistent or self._make_feed(number)
        order.plan(seed, skip)
        batches = iterate(feed)
        if self._is_stream:
            if self.num_workers == 0:
                batches = _randomness.drawing_apart(batches, seed)
            return ((batch, 0) for batch in batches), order
        return ((batch, order.consume()) for batch in batches), order

    def _make_feed(self, number: int) -> tuple[DataLoader[T], Order]:
        """The plain loader that does the work, over an order that can skip."""
        arguments = _arguments_of(self)
        arguments["worker_init_fn"] = partial(start_worker, self.worker_init_fn)
        sampler = self.sampler if self.batch_sampler is None else self.batch_sampler
        order = Order(sampler, for_workers=self.num_workers > 0)
        if self.batch_sampler is not None and not self._is_stream:
            arguments.update(batch_sampler=order, sampler=None, batch_size=1, drop_last=False)
        elif not self._is_stream:
            arguments["sampler"] = order
        feed: DataLoader[T] = DataLoader(**arguments)
        if self.persistent_workers:
            self._persistent = feed, order
            if number > 0:
                self._start_workers_again(feed)
        return feed, order

    def _start_workers_again(self, feed: DataLoader[T]) -> None:
        """Starting draws a seed, which the unbroken run drew only in its first pass."""
        if self.replay or self._is_stream:
            warnings.warn(
                "persistent workers lost their state with the earlier process, so a dataset that "
                "draws or counts in them will not resume exactly; set persistent_workers=False",
                stacklevel=2,
            )
        live = _randomness.all_states(self)
        iterate(feed)
        _randomness.set_all_states(self, live)


def _warn_of_other_pass(what: str) -> None:
    warnings.warn(
        f"the loader {what}, so a resume can miss or repeat examples. Peek or evaluate through "
        "its attribute `loader`, and call end_epoch() where you cut an epoch short",
        stacklevel=3,
    )


def _arguments_of(loader: DataLoader[Any]) -> dict[str, Any]:
    """Those that make an equal loader, less the ones that DataLoader derives from others."""
    if isinstance(loader.dataset, IterableDataset):
        derived = {"sampler", "batch_sampler"}
    elif loader.batch_size is None and loader.batch_sampler is not None:
        derived = {"sampler", "batch_size", "drop_last"}
    else:
        derived = {"batch_sampler"}
    return {name: getattr(loader, name) for name in _ARGUMENTS - derived}
