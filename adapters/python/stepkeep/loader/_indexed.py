"""The place in a DataLoader over a map-style dataset, which skips used batches by index."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from .._items.state import RankChange
from ._cursor import Cursor
from ._listed import is_unrepeatable, listed, order_in
from ._order import Order, checksum_of
from ._place import length_of, report
from ._position import Pass, Position, Progress
from ._randomness import States, seed_of_pass
from ._sharding import Sharding
from ._tracking import Accepted
from ._workers import WorkerBatch
from ._working_copy import WorkingCopy, workers_keep_state


class IndexedCursor(Cursor):
    """Workers report their generators with each batch, and get them back. A resume loads the last
    used batch again, to see whether the dataset has other state too."""

    KIND = "indexed"
    _checks_batches = True

    def __init__(self, loader: Any) -> None:
        super().__init__(loader)
        self._first_number = 0  # The number of the batch that the first worker began with.
        self._copy = WorkingCopy(loader, reports=True)
        self._rest: tuple[Pass, list[Any]] | None = None
        self._lists_orders: bool | None = None

    def close(self) -> None:
        self._copy.close()

    def _layout(self) -> dict[str, Any]:
        sharding = Sharding(self.loader)
        return super()._layout() | {
            "batch_size": sharding.batch_size or self.loader.batch_size,
            "examples": length_of(self.loader.dataset),
            "shards": sharding.shards,
        }

    def state_dict(self, ahead: int = 0) -> dict[str, Any]:
        state = super().state_dict(ahead)
        is_whole = state["position"] and state["position"]["offset"] is None
        return state | {"batches": length_of(self.loader) if is_whole else None}

    def _count_to_load_again(self, ahead: int) -> int:
        count = max(ahead, 1)
        # Workers take turns, and start with the first.
        return count + (self._progress.consumed - self._first_number - count) % max(self.workers, 1)

    def _open(self, begun: Pass) -> Iterator[Any]:
        seed = seed_of_pass(self.loader.generator, begun.number)
        self._copy.keeps_order = not self.tracking.is_skipped
        if self._is_persistent and not self._copy.is_running:
            with self._starting_workers(begun):
                if begun.had_workers:
                    self._copy.iterate(())
        sharding = Sharding(self.loader)
        self._first_number = self._progress.consumed
        known = {key: value for key, value in self._progress.workers.items() if key < self.workers}
        is_shared = self._shared_seed is not None and sharding.shards > 1
        self._order = Order(
            self._indices_of(begun, sharding),
            sharding,
            self._generators,
            begun,
            self._progress,
            seed,
            (self._shared_seed or 0) + (begun.number * 0x9E3779B1) if is_shared else None,
            known,
        )
        return self._counted(self._copy.iterate(self._order), self._order)

    def _indices_of(self, begun: Pass, sharding: Sharding) -> Any:
        if begun.offset is not None:
            return self._redivided_batches(begun)
        if self._lists_orders is None and begun.first is None:
            is_doubtful = not sharding.is_known and not self.tracking.is_skipped
            self._lists_orders = is_doubtful and is_unrepeatable(
                sharding.sampler, self.loader.dataset
            )
        if self._lists_orders and begun.first is None and begun.listed is None:
            begun.listed = listed(sharding.sampler)
            if begun.listed is None:
                self.tracking.note_flaw(
                    "has a sampler that cannot repeat its order, which is too long or too odd to "
                    "be saved. Let it draw from a seeded generator"
                )
        return sharding.sampler if begun.listed is None else order_in(begun.listed)

    def _counted(self, batches: Iterator[Any], order: Order) -> Iterator[Any]:
        for batch in batches:
            before, last = self._progress, order.in_flight.popleft()
            if type(batch) is WorkerBatch:
                workers = {**before.workers, batch.worker: batch.states}
                self._progress = Progress(before.consumed, last, workers)
                yield batch.batch
            else:
                self._progress = Progress(before.consumed, last, before.workers)
                yield batch

    def _return_to(self, position: Position) -> Iterator[Any]:
        batches, is_same_order = self._restart_and_advance(position, skips=True)
        if not self._order.starts_the_same and self._order.keeps_state:
            return batches
        if not is_same_order:
            self._refuse(
                "did not repeat the start of its epoch, and would miss or repeat examples: its "
                "order has changed, or depends on something that is not in the checkpoint"
            )
        elif position.lacks_worker_states:
            # No fingerprint can show what the skip has lost, so the dataset is put to the test.
            if workers_keep_state(self.loader, self._order.first_indices):
                if self._is_persistent and position.begun.had_workers:
                    report([Accepted("was saved without the state of its persistent workers")])
                batches, _ = self._restart_and_advance(position, skips=False)
        elif position.marks and not self._last_batch_matches(position):
            batches = self._rebuild_last_batch(position)
        return batches

    def _rebuild_last_batch(self, position: Position) -> Iterator[Any]:
        skipped_to = self._last_batch
        if self.workers and self._first_batch_matches(position):
            # The workers keep something, which only loading the used batches rebuilds.
            batches, _ = self._restart_and_advance(position, skips=False)
            if self._last_batch_matches(position):
                return batches
        batches, _ = self._restart_and_advance(position, skips=True)
        # A batch that differs each time has no one right value, and its examples are right.
        if self._last_batch == skipped_to:
            self._refuse(
                "made another batch of the saved examples: the dataset or the collator has "
                "changed, or has state that is not in the checkpoint"
            )
        return batches

    def _restart_and_advance(self, position: Position, skips: bool) -> tuple[Iterator[Any], bool]:
        """Starts the pass again, and skips or loads its used batches. Returns the iterator, and
        whether the indices are as they were."""
        self.close()
        begun, saved = position.begun, position.progress
        batches = self._start(begun, saved if skips else Progress(workers=begun.workers_at_start))
        last = saved.last_indices
        if skips and saved.consumed:
            self._order.skip_used()
            last = self._order.last_skipped
        elif not skips:
            self._fetch_again(position, batches, saved.consumed)
            last = self._progress.last_indices
        if not self._order.starts_the_same and self._order.keeps_state:
            self._progress = replace(self._progress, consumed=position.used)
            return batches, False
        is_whole = self._fetch_again(position, batches, position.fetched)
        is_same = self._order.starts_the_same and saved.last_indices in (None, last)
        return batches, is_same and is_whole

    def _first_batch_matches(self, position: Position) -> bool:
        self.close()
        begun = position.begun
        self._fetch(begun, self._start(begun, Progress(workers=begun.workers_at_start)))
        return self._last_batch == begun.first_batch

    # Another count of ranks, or another batch size

    def _generators_after_rank_change(self, state: Mapping[str, Any], change: RankChange) -> States:
        """If the ranks divide one order, they share its generators. The others get fresh seeds."""
        saved, layout = state["generators"], {"shards": 1} | state["layout"]
        shared = []
        if _are_divided(layout, self._layout(), change):
            shared = self._generators.paths_of(Sharding(self.loader).base_generators)
        kept = {path: saved[path] for path in shared if path in saved}
        salt = checksum_of((state.get("seed"), state["passes"], change.ranks))
        self._generators.reseed(salt, kept)
        return super()._generators_after_rank_change(state, change) | kept

    def _adapt_position(
        self, position: Position, state: Mapping[str, Any], change: RankChange | None
    ) -> tuple[Position | None, list[str]]:
        live = self._layout()
        saved = state["layout"]
        if "shards" not in saved:  # An early checkpoint, which may lack the batch size too.
            saved = live | {key: value for key, value in saved.items() if value is not None}
        if change and not _are_divided(saved, live, change):
            cause = "its sampler does not divide one order among the ranks in a way that is known"
        elif saved["examples"] != live["examples"] and not self._has_grown(state, change):
            cause = f"its dataset had {saved['examples']} examples, and has {live['examples']}"
        elif not change and all(saved[key] == live[key] for key in ("batch_size", "shards")):
            position.lacks_worker_states = self._own_workers > 0 and position.is_only_a_count
            if saved["num_workers"] != self._own_workers:
                position.last_batch = None  # Other workers draw other numbers.
            return position, []
        elif divided := self._divide_anew(position, saved):
            return divided, []
        else:
            cause = "the order of that epoch cannot be made again"
        return self._position_by_count(position, saved["batch_size"], change, cause)

    def _has_grown(self, state: Mapping[str, Any], change: RankChange | None) -> bool:
        """Whether training changed the dataset's length, which the program may yet bring back."""
        return bool(self._identity) and not change and state.get("data") == self._identity

    def _divide_anew(self, position: Position, saved: Mapping[str, Any]) -> Position | None:
        old = position.begun
        if old.order is None or old.draws_as_it_goes or old.listed:
            return None
        per_step = saved["shards"] * (saved["batch_size"] if old.order["is_batched"] else 1)
        begun = Pass(
            old.number,
            had_workers=old.had_workers,
            draws_as_it_goes=False,
            order=old.order if old.first is None else {"global": old.first["global"]} | old.order,
            offset=(old.offset or 0) + position.used * per_step,
        )
        return Position(begun) if self._divide(begun) else None

    def _divide(self, begun: Pass) -> bool:
        assert begun.order is not None
        sharding = Sharding(self.loader)
        with self._generators.preserved():
            order = sharding.order(begun.order)
        if order is None or begun.order.get("head") not in (None, checksum_of(order[:1])):
            return False
        self._rest = begun, sharding.divide(order[begun.offset :])
        return True

    def _redivided_batches(self, begun: Pass) -> list[Any]:
        is_made = (self._rest and self._rest[0] is begun) or self._divide(begun)
        return self._rest[1] if is_made and self._rest else []

    def batches_left(self) -> int | None:
        position = self._restored
        if position is None or position.begun.offset is None:
            return super().batches_left()
        return max(len(self._redivided_batches(position.begun)) - position.used, 0)

    def end_epoch(self) -> None:
        super().end_epoch()
        self._rest = None


def _are_divided(saved: Mapping[str, Any], live: Mapping[str, Any], change: RankChange) -> bool:
    pairs = (saved, change.saved_ranks), (live, change.ranks)
    return all(ranks == 1 or layout["shards"] > 1 for layout, ranks in pairs)
