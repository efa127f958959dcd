"""The place in a loader that can only be iterated again: over a stream, or of any other kind."""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext, suppress
from dataclasses import replace
from itertools import chain, islice
from typing import Any

import torch
from torch.utils.data import IterableDataset

from .._items.state import RankChange
from ._cursor import Cursor
from ._datasets import datasets_streams
from ._fingerprint import is_alike
from ._own_seeds import note_seeds, with_own_seeds
from ._parts import inner_loaders
from ._patching import override
from ._place import report
from ._position import Pass, Position, Progress
from ._randomness import seed_of_pass
from ._tracking import Accepted
from ._twins import twin_of
from ._working_copy import WorkingCopy, has_stock_iteration


def _reader_of(loader: Any) -> Any:
    """The plain DataLoader that reads the stream: `loader`, or the only one in its pipeline."""
    found = [loader] if has_stock_iteration(loader) else inner_loaders(loader)
    is_plain = len(found) == 1 and has_stock_iteration(found[0])
    return found[0] if is_plain and isinstance(found[0].dataset, IterableDataset) else None


class StreamCursor(Cursor):
    """A resume loads the epoch's used batches again."""

    KIND = "stream"
    _checks_batches = True

    def __init__(self, loader: Any) -> None:
        self._reader = _reader_of(loader)
        super().__init__(loader, self._reader)
        self._copy = None if self._reader is None else WorkingCopy(self._reader, reports=False)
        self._release_reader: Callable[[], None] = lambda: None
        self._twin: Any = None

    def close(self) -> None:
        self._release_reader()
        if self._copy:
            self._copy.close()

    def _needs_marks(self) -> bool:
        return False

    def _begin(self) -> Iterator[Any]:
        self._ask_workers()
        if self._passes == 0:
            self._twin = self._make_twin()
        return super()._begin()

    def _open(self, begun: Pass) -> Iterator[Any]:
        generator = getattr(self.loader, "generator", None)
        seed = seed_of_pass(generator if type(generator) is torch.Generator else None, begun.number)
        self._progress = replace(self._progress, workers={})  # `begun` has them.
        if self._reader is self.loader:
            batches = self._read(begun)
            return batches if self.workers else self._with_own_seeds(batches, begun, seed)
        if self._reader is not None:
            self._release_reader = override(self._reader, __iter__=lambda: self._read(begun))
        with self._starting_workers(begun) if self._is_opaque else nullcontext():
            batches = self._iterate_plainly()
        draws_here = self._reader is not None or not self.workers
        return self._with_own_seeds(batches, begun, seed) if draws_here else batches

    @property
    def _is_opaque(self) -> bool:
        """Whether its own design starts persistent workers, which are not running yet."""
        is_idle = getattr(self.loader, "_iterator", None) is None
        return self._reader is None and self._is_persistent and is_idle

    def _read(self, begun: Pass) -> Iterator[Any]:
        assert self._copy is not None
        self._copy.keeps_order = not self.tracking.is_skipped
        with nullcontext() if self._copy.is_running else self._starting_workers(begun):
            return self._copy.iterate(None, begun.workers_at_start, begun.readers)

    def _fetch(self, begun: Pass, batches: Iterator[Any]) -> bool:
        if not super()._fetch(begun, batches):
            self._ask_workers()
            return False
        if self._twin is not None:
            self._compare_with_twin(begun)
        return True

    def end_epoch(self) -> None:
        self._ask_workers()
        super().end_epoch()

    def _ask_workers(self) -> None:
        if self._copy and (states := self._copy.ask_workers()):
            self._progress = replace(self._progress, workers=states)

    def _make_twin(self) -> Any:
        """What can read the first batch once more, and leave the stream as it is."""
        tracking = self.tracking
        if tracking.name is None or tracking.is_skipped or not tracking.checks_streams:
            return None
        if type(self.loader) in (list, tuple, range) or datasets_streams(self.loader):
            return None
        has_workers = self._reader is self.loader and self._own_workers  # They copy the stream.
        return copy.copy(self.loader) if has_workers else twin_of(self.loader)

    def _compare_with_twin(self, begun: Pass) -> None:
        twin, self._twin = StreamCursor(self._twin), None
        # A twin may lack what the stream's own pickling leaves out, and then shows nothing.
        with self._generators.preserved(), suppress(Exception):
            twin._start_with_one_batch(replace(begun))
            if not is_alike(twin._last_outline(), self._last_outline()):
                self.tracking.note_flaw(
                    "gives another first batch each time it starts, so a resume cannot find its "
                    "place. Give each of the stream's shuffles and generators a seed"
                )
        twin.close()

    def _with_own_seeds(self, batches: Iterator[Any], begun: Pass, seed: int) -> Iterator[Any]:
        if begun.first is None:
            begun.first = self._generators.get()
        else:
            self._generators.set(begun.first)
        first = list(islice(batches, 1))
        note_seeds(begun)
        yield from chain(first, with_own_seeds(batches, begun, seed))

    def _return_to(self, position: Position) -> Iterator[Any]:
        begun = position.begun
        if not position.fetched:
            return self._start(begun, Progress())
        batches, first = self._start_with_one_batch(begun)
        if first != begun.first_batch:
            dataset = getattr(self.loader, "dataset", None)
            # `datasets` shows whether the program has restored it.
            goes_on = getattr(dataset, "_starting_state_dict", hasattr(dataset, "load_state_dict"))
            if not goes_on:
                batches, again = self._start_with_one_batch(begun)
                if goes_on := again != first:
                    self._refuse("does not repeat its stream, and would miss or repeat examples")
            if goes_on:
                self._progress = replace(self._progress, consumed=position.used + 1)
                return batches
        if position.used:
            self._waiting.clear()
        is_whole = self._fetch_again(position, batches, position.fetched)
        if is_whole and self._last_batch_matches(position):
            return batches
        if self._is_persistent and begun.had_workers and self._workers_start is None:
            report([Accepted("was saved without the state of its persistent workers")])
        else:
            self._refuse(
                "did not repeat the start of its epoch, and would miss or repeat examples: its "
                "stream has changed, or depends on something that is not in the checkpoint"
            )
        return batches

    def load_state_dict(self, state: Any, change: RankChange | None = None) -> list[str]:
        losses = super().load_state_dict(state, change)
        self._twin = None
        self._forget_other_workers(state)
        return losses

    def _start_with_one_batch(self, begun: Pass) -> tuple[Iterator[Any], int | None]:
        self.close()
        batches = self._start(begun, Progress())
        return batches, self._last_batch if self._fetch(begun, batches) else begun.first_batch

    def _adapt_position(
        self, position: Position, state: Mapping[str, Any], change: RankChange | None
    ) -> tuple[Position | None, list[str]]:
        saved, live = state["layout"], self._layout()
        if self._copy and not change:
            # An earlier release did not look for the workers in a pipeline.
            if self._reader is self.loader or "changed" in state:
                self._keep_readers(position, saved["num_workers"])
            saved = saved | {"num_workers": self._own_workers}
        if saved == live and not change:
            return position, []
        cause = "its stream depends on the count of ranks, workers or batches"
        fitted, losses = self._position_by_count(position, saved["batch_size"], change, cause)
        then, now = saved["batch_size"] or 0, live["batch_size"] or 0
        is_one_reader = not change and state["layout"]["num_workers"] == self._own_workers <= 1
        is_one_reader &= position.begun.readers is None
        is_same_order = is_one_reader and not (
            position.begun.first and position.begun.draws_as_it_goes
        )
        if is_same_order and then and now and position.used * then % now == 0:
            fitted.begun.first, fitted.begun.seeds = position.begun.first, position.begun.seeds
            fitted.begun.workers_at_start = position.begun.workers_at_start
            return fitted, []
        return fitted, losses
