"""The place in one loader. Its subclasses differ in how they get back to it."""

from abc import abstractmethod
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import torch

from .._binding.errors import StateMismatchError
from .._items.state import RankChange
from ._changes import Changes
from ._fingerprint import Outline, Samples, checksum_of_samples, is_alike, outline_of, samples_of
from ._identity import Identity, differences, identity_of
from ._own_seeds import END
from ._place import BareState, Place, has_keys, length_of, report
from ._position import Pass, Position, Progress
from ._randomness import Generators, Mark, States, states_of
from ._tracking import Accepted


class Cursor(Place):
    """A place that draws the same random numbers as its loader would, at the same moments."""

    KIND = ""

    def __init__(self, loader: Any, reader: Any = None) -> None:
        """`reader` is the DataLoader that has the workers, if that is not `loader` itself."""
        super().__init__(loader)
        reader = loader if reader is None else reader
        self._handed_out = 0
        self._own_workers: int = getattr(reader, "num_workers", 0) or 0
        self._is_persistent = self._own_workers > 0 and getattr(reader, "persistent_workers", False)
        self._has_workers = False  # Whether an unbroken run has persistent workers by now.
        self._workers_start: States | None = None  # The generators before those were started.
        self._changes = Changes(loader)
        self._generators = Generators(loader, self._changes)
        self._identity: Identity | None = None
        self._accepts_losses = False
        self._passes = 0  # The count of passes that have had a batch.
        self._shared_seed: int | None = None
        self._pass: Pass | None = None
        self._progress = Progress()
        self._restored: Position | None = None
        self._lookahead = 0
        self._waiting: deque[Any] = deque()  # Fetched, and not handed out.
        self._history: deque[tuple[Progress, Mark | None]] = deque()  # Before the last fetches.
        self._last_samples: Samples | None = None

    def cursors(self) -> "list[Cursor]":
        return [self]

    def identity(self) -> Identity:
        if self._identity is None:
            self._identity = identity_of(self.loader)
        return self._identity

    @property
    def workers(self) -> int:
        """The count of workers in this pass."""
        readers = self._pass.readers if self._pass else None
        return self._own_workers if readers is None else readers

    def numbers(self) -> States:
        """The epochs and other scalars that a program may set in the loader's parts."""
        own = {path: each for path, each in self._generators.own().items() if type(each) is int}
        return {**own, **self._changes.get()["scalars"]}

    def set_numbers(self, numbers: States) -> None:
        self._changes.set({"scalars": numbers}, undoes_others=False)
        self._generators.set_own({key: each for key, each in numbers.items() if type(each) is int})

    # What a subclass decides

    _checks_batches = False
    """Whether batches get fingerprints."""

    @abstractmethod
    def _open(self, begun: Pass) -> Iterator[Any]:
        """Iterates the loader from `_progress` on, and updates all of that but `consumed`."""

    @abstractmethod
    def _return_to(self, position: Position) -> Iterator[Any]:
        """Gets back to `position`, through `_fetch_again`. It may change any generator."""

    @abstractmethod
    def _adapt_position(
        self, position: Position, state: Mapping[str, Any], change: RankChange | None
    ) -> tuple[Position | None, list[str]]:
        """The saved position for the live loader and ranks, and what is lost on the way."""

    def _layout(self) -> dict[str, Any]:
        """What a count of batches depends on."""
        batch_size = getattr(self.loader, "batch_size", None)
        return {"batch_size": batch_size, "num_workers": self._own_workers}

    def _needs_marks(self) -> bool:
        """In a pass without workers."""
        return self._checks_batches or self._lookahead > 0

    def _count_to_load_again(self, ahead: int) -> int:
        return ahead

    def _snapshot(self) -> Progress:
        return self._progress

    # Iterating

    @property
    def handed_out(self) -> int:
        return self._handed_out

    @property
    def is_exhausted(self) -> bool:
        return self._pass is not None and self._pass.is_exhausted and not self._waiting

    @property
    def is_restored(self) -> bool:
        return self._restored is not None

    def expect_lookahead(self, batches: int) -> None:
        self._lookahead = batches

    def __iter__(self) -> Iterator[Any]:
        return self._begin() if self._restored is None else self._resume(self._restored)

    def _begin(self) -> Iterator[Any]:
        self._generators = Generators(self.loader, self._changes)
        workers = self._progress.workers if self._is_persistent else {}
        begun = Pass(
            self._passes,
            had_workers=self._has_workers,
            workers_at_start=workers,
            draws_as_it_goes=False,
        )
        return self._hand_out(begun, self._start(begun, Progress(workers=workers)))

    def _resume(self, position: Position) -> Iterator[Any]:
        """Waits for the first `next`, which under Accelerate's dispatcher only rank 0 calls."""
        self._generators = Generators(self.loader, self._changes)
        self._pass, self._progress = position.begun, position.progress
        self._waiting.clear()
        self._history.clear()
        batches: Iterator[Any] = iter(())
        if position.ahead or not position.begun.is_exhausted:
            is_new = position.begun.start is None  # Its draws are still to be made.
            with nullcontext() if is_new else self._generators.preserved():
                batches = self._return_to(position)
        self._restored = None
        yield from self._hand_out(position.begun, batches)

    def _start(self, begun: Pass, progress: Progress) -> Iterator[Any]:
        if begun.start is None:
            begun.start = self._generators.get(starts_a_pass=True)
        else:
            self._generators.set(begun.start)
        self._pass, self._progress = begun, progress
        self._waiting.clear()
        self._history.clear()
        batches = self._open(begun)
        self._has_workers = self._is_persistent and begun.readers is None
        return batches

    @contextmanager
    def _starting_workers(self, begun: Pass) -> Iterator[None]:
        """Persistent workers that an unbroken run has already start as they did then, and without
        a draw. They copy the dataset as it is, and take their seeds from torch's generator."""
        if not (begun.had_workers and self.workers):
            if self._is_persistent and begun.readers is None:
                now = self._generators.get(starts_a_pass=True)
                self._workers_start = now | {"global": {"torch": now["global"]["torch"]}}
            yield
            return
        with self._generators.preserved():
            if self._workers_start:
                self._generators.set(self._workers_start)
            yield

    def _hand_out(self, begun: Pass, batches: Iterator[Any]) -> Iterator[Any]:
        while self._waiting or (not begun.is_exhausted and self._fetch(begun, batches)):
            self._handed_out += 1
            yield self._waiting.popleft()
        begun.is_exhausted = True

    def _fetch(self, begun: Pass, batches: Iterator[Any]) -> bool:
        lookahead, history, waiting = self._lookahead, self._history, self._waiting
        before = self._snapshot() if lookahead else self._progress
        workers = self._own_workers if begun.readers is None else begun.readers
        mark = self._generators.mark() if not workers and self._needs_marks() else None
        batch = next(batches, END)
        if batch is END:
            return False
        waiting.append(batch)
        history.append((before, mark))
        while len(history) > len(waiting) + lookahead + workers:
            history.popleft()
        now = self._progress
        self._progress = Progress(before.consumed + 1, now.last_indices, now.workers, now.state)
        if self._passes <= begun.number:
            self._passes = begun.number + 1
        if self._checks_batches:
            self._last_samples = samples_of(batch)
            if before.consumed == 0 and begun.first_batch is None:
                begun.first_batch = self._last_batch
        return True

    @property
    def _last_batch(self) -> int | None:
        """The fingerprint of the last batch that was fetched."""
        return None if self._last_samples is None else checksum_of_samples(self._last_samples)

    def _last_outline(self) -> Outline:
        return outline_of(self._last_samples or [])

    def _fetch_again(self, position: Position, batches: Iterator[Any], until: int) -> bool:
        """Fetches until the pass has given `until` batches, and keeps those that training has not
        had. Returns whether there were as many."""
        for number in range(self._progress.consumed, until):
            index = number - position.progress.consumed
            if index >= 0 and (mark := position.marks[index]):
                self._generators.set(mark)
            if not self._fetch(position.begun, batches):
                return False
            if number < position.used:
                self._waiting.clear()
        return True

    def _last_batch_matches(self, position: Position) -> bool:
        if position.last_batch in (None, self._last_batch):
            return True
        return is_alike(position.last_outline, self._last_outline())

    def _as_losses(self, losses: list[str]) -> list[str]:
        return [Accepted(each) for each in losses] if self._accepts_losses else losses

    def _refuse(self, loss: str) -> None:
        """Unless losses are accepted."""
        report(self._as_losses([loss]))

    def end_epoch(self) -> None:
        super().end_epoch()
        self._pass = self._restored = None
        self._waiting.clear()

    # Saving and restoring

    def state_dict(self, ahead: int = 0) -> dict[str, Any]:
        position = self._restored or self._position(ahead + len(self._waiting))
        is_between_passes = position is None and self._is_persistent
        return {
            "kind": self.KIND,
            "layout": self._layout(),
            "passes": self._passes,
            "position": position and position.to_dict(),
            "generators": Generators(self.loader).own(),
            "changed": self._changes.get(with_orders=True),
            "data": self._identity,
            "has_workers": self._has_workers,
            "workers_start": self._workers_start,
            "workers": self._progress.workers if is_between_passes else {},
            "seed": torch.initial_seed(),
            "shared_seed": self._shared_seed,
        }

    def _position(self, ahead: int) -> Position | None:
        if self._pass is None:
            return None
        is_over = self._pass.is_exhausted and not ahead
        count = 0 if is_over else min(self._count_to_load_again(ahead), len(self._history))
        again = list(self._history)[len(self._history) - count :]
        progress = again[0][0] if again else self._snapshot()
        marks = [mark and states_of(mark) for _, mark in again]
        outline = self._last_outline() if self._checks_batches else None
        return Position(self._pass, progress, marks, min(ahead, count), self._last_batch, outline)

    @staticmethod
    def is_own(state: object) -> bool:
        return has_keys(state, "layout", "passes", "position", "generators")

    def check_state(self, state: Any) -> None:
        if not self.is_own(state):
            raise StateMismatchError(
                "a loader is tracked, but something else was saved under that name; skip its "
                "item to start the epoch afresh"
            )

    def load_state_dict(self, state: Any, change: RankChange | None = None) -> list[str]:
        self._accepts_losses = self.tracking.accepts()
        if change and not self.is_own(state):
            return self._as_losses(["keeps a state for each rank, which cannot be divided anew"])
        if not change:
            self.check_state(state)
        # The pin has let other data through, so there is no place to be exact about.
        self._accepts_losses |= bool(differences(state.get("data"), self._identity or {}))
        self.close()
        self._changes.set(state.get("changed", {}))
        self._generators = Generators(self.loader, self._changes)
        self._workers_start = None if change else state.get("workers_start")
        self._passes, own = state["passes"], state["generators"]
        self._has_workers = self._is_persistent and state.get("has_workers", self._passes > 0)
        self._shared_seed = state.get("shared_seed")
        self._progress = Progress(workers={} if change else state.get("workers", {}))
        position, losses = None, list[str]()
        if state["position"] is not None and state.get("kind", self.KIND) != self.KIND:
            losses = ["is of another kind than the saved one, whose place it cannot find"]
        elif state["position"] is not None:
            saved = Position.from_dict(state["position"], self._passes)
            position, losses = self._adapt_position(saved, state, change)
            is_over = saved.begun.is_exhausted and not saved.ahead
            if losses and (is_over or saved.used == state.get("batches")):
                position, losses = Position(Pass(saved.begun.number, is_exhausted=True)), []
        if change:
            # The ranks may have drawn one order from equal seeds, and now have different ones.
            self._shared_seed = self._shared_seed or state.get("seed", 0)
            own = self._generators_after_rank_change(state, change)
        self._generators.set_own(own)
        self._restore(position)
        return self._as_losses(losses)

    def _keep_readers(self, position: Position, saved_workers: int) -> None:
        """Workers divide a stream, so the pass goes on with as many as began it."""
        if position.begun.readers is None and saved_workers != self._own_workers:
            position.begun.readers = saved_workers

    def _forget_other_workers(self, state: Any) -> None:
        """The next pass starts its own, if the saved states are those of another count."""
        if self.is_own(state) and state["layout"]["num_workers"] != self._own_workers:
            self._has_workers, self._progress = False, replace(self._progress, workers={})

    def _generators_after_rank_change(self, state: Mapping[str, Any], change: RankChange) -> States:
        """The generators and numbers of rank 0 that every rank is to have."""
        return {path: each for path, each in state["generators"].items() if type(each) is int}

    def _restore(self, position: Position | None) -> None:
        self._pass, self._restored = None, position
        self.loop.is_open = False
        if position is not None:
            self._progress = position.progress

    def load_bare_state(self, bare: BareState) -> None:
        if self.is_own(bare.state):
            report(self.load_state_dict(bare.state))
            return
        self._has_workers = self._is_persistent and bare.epoch > 0
        if bare.skips:
            self._restore(Position(Pass(0), Progress(bare.used)) if bare.used else None)
        elif bare.used and bare.start is None:
            report([Accepted("had no state when it was saved, so its epoch starts again")])
        elif bare.used:
            # Loads the whole epoch again if it has workers, as their generators are not known.
            skipped = bare.used if self.workers == 0 and bare.used > self._lookahead else 0
            marks: list[States | None] = [None] * (bare.used - skipped + self._lookahead)
            if skipped and marks:
                marks[0] = {"global": bare.before_last, "own": {}}
            begun = Pass(0, {"global": bare.start, "own": {}}, had_workers=self._has_workers)
            self._restore(Position(begun, Progress(skipped), marks, self._lookahead))

    def batches_left(self) -> int | None:
        length, position = length_of(self.loader), self._restored
        if length is None or position is None:
            return length
        is_over = position.begun.is_exhausted and not position.ahead
        return 0 if is_over else max(length - position.used, 0)

    def _position_by_count(
        self, position: Position, saved_size: int | None, change: RankChange | None, cause: str
    ) -> tuple[Position, list[str]]:
        """A position that keeps only the count of used examples, and what that loses."""
        then, now = saved_size or 1, self._layout()["batch_size"] or 1
        if change:
            then, now = then * change.saved_ranks, now * change.ranks
        examples = position.used * then
        start = None if change else position.begun.start  # Each rank draws for itself.
        begun = Pass(position.begun.number, start, had_workers=position.begun.had_workers)
        unit = "examples" if saved_size else "batches"
        loss = (
            f"cannot tell which {unit} of its epoch were used, as {cause}. Passing over the first "
            f"{examples // now * now} repeats up to {examples}, and skips as many"
        )
        return Position(begun, Progress(examples // now)), [loss] if examples else []
