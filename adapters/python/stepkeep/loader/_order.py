"""The indices of a pass, on their way from the user's sampler to torch's loader."""

import zlib
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import Any

from ._own_seeds import note_seeds, with_own_seeds
from ._position import Pass, Progress, WorkerStates
from ._randomness import Generators, seeded, seeds_from
from ._sharding import Sharding
from ._workers import Task


@dataclass
class Order:
    """A sampler that leaves out the used part of another, and notes how that one starts."""

    sampler: Iterable[Any]
    sharding: Sharding
    generators: Generators
    begun: Pass
    progress: Progress
    """Where to start."""
    seed: int
    shared_seed: int | None
    """If set, the order is drawn from it, and so is the same on all ranks."""
    worker_states: WorkerStates
    """The generators that each worker gets back with its first indices."""

    starts_the_same: bool = True
    last_skipped: int | None = None
    first_indices: Any = None
    """The indices of the pass's first batch, once they are drawn."""
    in_flight: deque[int] = field(default_factory=deque)
    """The checksum of the indices of each batch that is issued and not consumed."""

    def __iter__(self) -> Iterator[Any]:
        # Not a generator itself: a sampler may draw in iter(), and must do so when torch asks.
        before = self.generators.get(), self.sharding.describe_order()
        with self._drawing_for_all_ranks():
            self._source = iter(self.sampler)
        after = self.generators.get()
        has_drawn = any(after[part] != before[0][part] for part in ("global", "own"))
        self._drawn_from = before if has_drawn else None
        self._rest: Iterator[Any] | None = None
        indices = self._issue()
        return _Indices(indices, self._source) if hasattr(self._source, "state_dict") else indices

    def skip_used(self) -> Iterator[Any]:
        """Passes over the used indices, once, and returns the rest. Iterating calls it too."""
        if self._rest is not None:
            return self._rest
        self._note_or_repeat_start()
        with self._drawing_for_all_ranks():
            first = list(islice(self._source, 1))
            if not self.sharding.draws_at_once:
                note_seeds(self.begun)
        self.first_indices = first[0] if first else None
        checksum = checksum_of(first)
        if self.begun.first_indices is None:
            self.begun.first_indices = checksum
            head = self.sharding.head_of(first)
            if self.begun.order and self.begun.offset is None and head:
                self.begun.order["head"] = checksum_of(head)
        self.starts_the_same = checksum == self.begun.first_indices

        # A sampler that the program has restored is past the used indices already.
        skip = self.progress.consumed if self.starts_the_same or not self.keeps_state else 0
        if self.sharding.draws_at_once:
            self._rest = chain(first, self._source)
        else:
            unseeded = 0 if self.begun.draws_as_it_goes else max(skip - 1, 0)
            later = with_own_seeds(self._source, self.begun, self.seed, unseeded)
            self._rest = chain(first, islice(self._source, unseeded), later)
        for index in deque(islice(self._rest, skip), maxlen=1):
            self.last_skipped = checksum_of(index)
        return self._rest

    @property
    def keeps_state(self) -> bool:
        return any(hasattr(each, "load_state_dict") for each in self.sharding.samplers)

    def _note_or_repeat_start(self) -> None:
        begun = self.begun
        if begun.first is None:
            now = self._drawn_from or (self.generators.get(), self.sharding.describe_order())
            begun.first = now[0]
            if begun.offset is None:
                begun.order = now[1] | {"seed": self.shared_seed}
        elif self._drawn_from is None:
            self.generators.set(begun.first)

    def _drawing_for_all_ranks(self) -> Any:
        return nullcontext() if self.shared_seed is None else seeded(seeds_from(self.shared_seed))

    def _issue(self) -> Iterator[Any]:
        for number, index in enumerate(self.skip_used()):
            self.in_flight.append(checksum_of(index))
            yield Task(index, self.worker_states[number]) if number in self.worker_states else index


class _Indices:
    """Shows torchdata the state of the sampler's own iterator."""

    def __init__(self, indices: Iterator[Any], source: Any) -> None:
        self._indices = indices
        self.state_dict, self.load_state_dict = source.state_dict, source.load_state_dict

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        return next(self._indices)


def checksum_of(index: object) -> int:
    return zlib.crc32(repr(index).encode())
