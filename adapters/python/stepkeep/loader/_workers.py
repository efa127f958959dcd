"""Takes the workers' generators to the main process with each batch, and back after a restore."""

import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from torch.utils.data import get_worker_info
from torch.utils.data._utils.pin_memory import pin_memory

from ._randomness import Generators, States
from ._signals import shielded

_generators: Generators | None = None  # In a worker: the generators of its dataset and collator.


def end_promptly_when_collected(batches: Any) -> None:
    """If the collector took an iterator's queues along with it, its workers would never hear that
    they are to end, and it would wait five seconds for each."""
    if hasattr(batches, "_index_queues") and not hasattr(batches, "_stepkeep_queues"):
        queues = [*batches._index_queues, batches._worker_result_queue]
        batches._stepkeep_queues = weakref.finalize(batches, queues.clear)


@dataclass
class WorkerBatch:
    batch: Any
    worker: int
    states: States

    def pin_memory(self) -> "WorkerBatch":
        """torch calls it for a loader that pins its batches."""
        return WorkerBatch(pin_memory(self.batch), self.worker, self.states)  # type: ignore[no-untyped-call]


class ReportingCollator:
    """A `collate_fn` that gives a WorkerBatch."""

    def __init__(self, collate: Callable[[Any], Any]) -> None:
        self.collate = collate

    def __call__(self, examples: Any) -> WorkerBatch:
        batch, worker = self.collate(examples), get_worker_info()
        assert worker is not None and _generators is not None
        return WorkerBatch(batch, worker.id, _generators.get())


@dataclass
class WorkerInit:
    """A `worker_init_fn` that runs the user's, and then restores the worker's generators."""

    users_init: Callable[[int], None] | None
    collate: Callable[[Any], Any]
    states: Mapping[int, States]

    def __call__(self, worker: int) -> None:
        global _generators
        shielded(self.users_init)(worker)
        info = get_worker_info()
        assert info is not None
        _generators = Generators(SimpleNamespace(dataset=info.dataset, collate_fn=self.collate))
        if worker in self.states:
            _generators.set(self.states[worker])


@dataclass
class Task:
    """Arrives in a worker as the bare index, having restored that worker's generators. They travel
    in the pickle so that the dataset, which workers can see, needs no wrapper."""

    index: object
    states: States

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore_generators, (self.index, self.states)


def _restore_generators(index: object, states: States) -> object:
    if _generators is not None:
        _generators.set(states)
    return index
