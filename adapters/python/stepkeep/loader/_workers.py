"""Takes the workers' generators to the main process with each batch, and back after a restore."""

import pickle
import weakref
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from itertools import count, repeat
from types import SimpleNamespace
from typing import Any

from torch.utils.data import get_worker_info
from torch.utils.data._utils.pin_memory import pin_memory

from ._changes import Changes
from ._patching import override, plain_class
from ._randomness import Generators, States
from ._signals import shielded

_generators: Generators | None = None  # In a worker: the generators of its dataset and collator.
_is_asked = False  # In a worker: whether this pass is only for its state.
_LONG_STATES = ("python", "numpy")
_pickled: dict[str, tuple[Any, bytes]] = {}  # In a worker: the last of each, and its pickle.
_LONGEST_ORDER = 1 << 16  # To read a list, a forked worker copies the pages of all its members.


def is_followed(batches: Any) -> bool:
    return hasattr(batches, "_stepkeep_is_followed")


def end_promptly_when_collected(batches: Any) -> None:
    """If the collector took an iterator's queues along with it, its workers would never hear that
    they are to end, and it would wait five seconds for each."""
    if hasattr(batches, "_dataset"):
        batches._stepkeep_is_followed = True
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

    def __reduce__(self) -> tuple[Any, ...]:
        """Two of the states are hundreds of numbers, which most batches leave as they are."""
        live = self.states["global"]
        for name in _LONG_STATES:
            if _pickled.get(name, (None,))[0] is not live[name]:
                _pickled[name] = live[name], pickle.dumps(live[name])
        sent = live | {name: _pickled[name][1] for name in _LONG_STATES}
        return _receive, (self.batch, self.worker, self.states | {"global": sent})


_unpickled = lru_cache(maxsize=128)(pickle.loads)


def _receive(batch: Any, worker: int, states: States) -> WorkerBatch:
    states["global"] |= {name: _unpickled(states["global"][name]) for name in _LONG_STATES}
    return WorkerBatch(batch, worker, states)


class ReportingCollator:
    """A `collate_fn` that gives a WorkerBatch: always, or only in a pass that asks for it."""

    def __init__(self, collate: Callable[[Any], Any], always: bool = True) -> None:
        self.collate, self.always = collate, always

    def __call__(self, examples: Any) -> Any:
        batch, worker = None if _is_asked else self.collate(examples), get_worker_info()
        if not (self.always or _is_asked):
            return batch
        assert worker is not None and _generators is not None
        return WorkerBatch(batch, worker.id, _generators.get(starts_a_pass=_is_asked))


@dataclass
class WorkerInit:
    """A `worker_init_fn` that runs the user's, and then restores the worker's generators."""

    users_init: Callable[[int], None] | None
    collate: Callable[[Any], Any]
    states: Mapping[int, States]
    answers: bool = False
    """Whether every second pass over its stream is one that asks for the worker's state."""

    def __call__(self, worker: int) -> None:
        global _generators
        shielded(self.users_init)(worker)
        info = get_worker_info()
        assert info is not None
        is_wrapped = isinstance(self.collate, ReportingCollator)
        users_collate = vars(self.collate)["collate"] if is_wrapped else self.collate
        changes = Changes({"dataset": info.dataset, "collate_fn": users_collate}, _LONGEST_ORDER)
        parts = SimpleNamespace(dataset=info.dataset, collate_fn=self.collate)
        _generators = Generators(parts, changes)
        if worker in self.states:
            _generators.set(self.states[worker])
        if self.answers:
            _answer_every_second_pass(info.dataset, parts, changes)


def _answer_every_second_pass(stream: Any, parts: object, changes: Changes) -> None:
    passes = count()

    def iterate() -> Iterator[Any]:
        global _is_asked, _generators
        _is_asked = next(passes) % 2 == 1
        if _is_asked:
            _generators = Generators(parts, changes)
        return repeat(None) if _is_asked else iter(plain_class(stream).__iter__(stream))

    override(stream, __iter__=iterate)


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
