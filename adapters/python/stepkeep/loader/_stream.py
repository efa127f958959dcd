"""The place in a loader that can only be iterated again: over a stream, or of any other kind."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import chain, islice
from typing import Any

import torch

from .._items.state import RankChange
from ._cursor import Cursor
from ._own_seeds import note_seeds, with_own_seeds
from ._place import warn
from ._position import Pass, Position, Progress
from ._randomness import seed_of_pass
from ._working_copy import WorkingCopy, has_stock_iteration, warn_of_lost_workers


class StreamCursor(Cursor):
    """A resume loads the epoch's used batches again."""

    KIND = "stream"
    _checks_batches = True

    def __init__(self, loader: Any) -> None:
        super().__init__(loader)
        self._copy = WorkingCopy(loader, reports=False) if has_stock_iteration(loader) else None

    def close(self) -> None:
        if self._copy:
            self._copy.close()

    def _needs_marks(self) -> bool:
        return False

    def _open(self, begun: Pass) -> Iterator[Any]:
        generator = getattr(self.loader, "generator", None)
        seed = seed_of_pass(generator if type(generator) is torch.Generator else None, begun.number)
        if self._copy and self._is_persistent and begun.had_workers and not self._copy.is_running:
            warn_of_lost_workers()
            self._copy.start_workers(None)
        batches = self._copy.iterate(None) if self._copy else self._iterate_plainly()
        return batches if self.workers else self._with_own_seeds(batches, begun, seed)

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
                goes_on = again != first
            if goes_on:
                warn("does not repeat its stream, so it goes on from where that now starts")
                self._progress = replace(self._progress, consumed=position.used + 1)
                return batches
        if position.used:
            self._waiting.clear()
        is_whole = self._fetch_again(position, batches, position.fetched)
        is_same = is_whole and position.last_batch in (None, self._last_batch)
        if not is_same and not (self._is_persistent and begun.had_workers):  # That was said.
            warn(
                "did not repeat the start of its epoch, so this epoch may miss or repeat examples: "
                "its stream has changed, or depends on something that is not in the checkpoint"
            )
        return batches

    def _start_with_one_batch(self, begun: Pass) -> tuple[Iterator[Any], int | None]:
        self.close()
        batches = self._start(begun, Progress())
        return batches, self._last_batch if self._fetch(begun, batches) else begun.first_batch

    def _adapt_position(
        self, position: Position, state: Mapping[str, Any], change: RankChange | None
    ) -> tuple[Position | None, list[str]]:
        saved, live = state["layout"], self._layout()
        if saved == live and not change:
            return position, []
        cause = "its stream depends on the count of ranks, workers or batches"
        fitted, losses = self._position_by_count(position, saved["batch_size"], change, cause)
        then, now = saved["batch_size"] or 0, live["batch_size"] or 0
        is_one_reader = not change and saved["num_workers"] == self.workers <= 1
        is_same_order = is_one_reader and not (
            position.begun.first and position.begun.draws_as_it_goes
        )
        if is_same_order and then and now and position.used * then % now == 0:
            fitted.begun.first = position.begun.first
            return fitted, []
        return fitted, losses
