"""The indices of a pass, on their way from the user's sampler to torch's loader."""

import zlib
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

from torch.utils import data

from . import _randomness

_DRAWING_AT_ONCE = (
    data.DistributedSampler,
    data.RandomSampler,
    data.SequentialSampler,
    data.SubsetRandomSampler,
    data.WeightedRandomSampler,
)


class Order:
    """A sampler that leaves out the used part of another. It is empty until it has a plan."""

    def __init__(self, sampler: Iterable[Any], for_workers: bool) -> None:
        self.checksum = 0  # Of the indices skipped or consumed.
        self._sampler = sampler
        self._for_workers = for_workers
        self._seed: int | None = None
        self._skip = 0
        self._indices: Iterator[Any] = iter(())
        self._in_flight: deque[int] = deque()

    def plan(self, seed: int, skip: int) -> None:
        self._seed, self._skip, self.checksum = seed, skip, 0
        self._in_flight.clear()

    def skip_used(self) -> None:
        """Happens by itself before the first index, unless it is called sooner."""
        for index in islice(self._indices, self._skip):
            self.checksum = _extended(self.checksum, index)
        self._skip = 0

    def consume(self) -> int:
        """Notes that the loop has the next batch, and returns the checksum up to it."""
        self.checksum = self._in_flight.popleft()
        return self.checksum

    def __iter__(self) -> Iterator[Any]:
        if self._seed is None:
            return iter(())
        # Not a generator itself: a sampler may draw in iter(), and must do so when torch asks.
        self._indices = iter(self._sampler)
        if _may_draw_as_it_goes(self._sampler):
            self._indices = _randomness.drawing_apart(self._indices, self._seed)
        return self._issue(self._seed)

    def _issue(self, seed: int) -> Iterator[Any]:
        self.skip_used()
        checksum = self.checksum
        for index in self._indices:
            checksum = _extended(checksum, index)
            self._in_flight.append(checksum)
            yield _Task(index, seed + checksum) if self._for_workers else index


def _may_draw_as_it_goes(sampler: object) -> bool:
    """torch's samplers are done with the global generator by their first index."""
    if type(sampler) is data.BatchSampler:
        return _may_draw_as_it_goes(sampler.sampler)
    return type(sampler) not in _DRAWING_AT_ONCE


def _extended(checksum: int, index: object) -> int:
    return zlib.crc32(repr(index).encode(), checksum)


@dataclass
class _Task:
    """Arrives in a worker as the bare index, having seeded that worker's generators.

    A batch's augmentation thus owes nothing to earlier batches, which a resume need not load. The
    seed travels in the pickle so that the dataset, which workers can see, needs no wrapper.
    """

    index: object
    seed: int

    def __reduce__(self) -> tuple[Any, ...]:
        return _arrive, (self.index, self.seed)


def _arrive(index: object, seed: int) -> object:
    _randomness.seed_globals(seed)
    return index
