"""A copy of a DataLoader that does its work, so that the user's own stays as it is."""

import copy
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from types import FunctionType
from typing import Any

from torch.autograd import profiler
from torch.utils.data import DataLoader, dataloader

from .._codec.arrays import is_instance
from ._fingerprint import fingerprint
from ._patching import plain_class
from ._randomness import States, global_states
from ._signals import starting_workers
from ._workers import ReportingCollator, Task, WorkerInit, end_promptly_when_collected


def is_torchdata(loader: object) -> bool:
    return is_instance(loader, "torchdata.stateful_dataloader", "StatefulDataLoader")


def has_stock_iteration(loader: object) -> bool:
    """Whether it is a DataLoader with no iteration of its own design."""
    owner = next((each for each in plain_class(loader).__mro__ if "__iter__" in vars(each)), None)
    name = getattr(owner, "__name__", "")
    return owner is DataLoader or (is_torchdata(loader) and name == "StatefulDataLoader")


class _ReplaceableSampler:
    """A sampler that can be replaced under persistent workers."""

    indices: Iterable[Any] = ()

    def __iter__(self) -> Iterator[Any]:
        return iter(self.indices)


class WorkingCopy:
    def __init__(self, loader: Any, *, reports: bool) -> None:
        """With `reports`, a worker's batch comes as a `_workers.WorkerBatch`."""
        self._loader, self._reports = loader, reports
        self._sampler = _ReplaceableSampler()
        self._persistent: Any = None
        self._owes_answer = False
        self.keeps_order = True
        """Whether batches come in order even if the loader has `in_order=False`."""

    @property
    def is_running(self) -> bool:
        return self._persistent is not None

    def close(self) -> None:
        self._persistent, self._owes_answer = None, False

    def ask_workers(self) -> dict[int, States] | None:
        """Ends a pass of persistent workers over a stream, and returns their states. None if there
        is no such pass."""
        if not self._owes_answer:
            return None
        self._owes_answer = False
        answers = islice(self._persistent, self._persistent.num_workers)
        return {each.worker: each.states for each in answers}

    def iterate(
        self,
        indices: Iterable[Any] | None,
        states: Mapping[int, States] | None = None,
        workers: int | None = None,
    ) -> Iterator[Any]:
        """`indices` take the place of the sampler, unless the dataset is a stream. New workers get
        `states`, and `workers` is another count of them for this pass."""
        self.ask_workers()
        self._sampler.indices = indices or ()
        working = self._persistent
        if working is None:
            working = self._make(indices is not None, states or {}, workers)
        with starting_workers(working):
            batches: Iterator[Any] = iter(working)
        end_promptly_when_collected(batches)
        if working.persistent_workers:
            self._persistent, self._owes_answer = working, indices is None
        if is_torchdata(self._loader):
            self._loader._iterator = batches  # So that its own `state_dict` stays right.
        is_local = type(batches) is dataloader._SingleProcessDataLoaderIter
        return _fetch_directly(batches) if is_local and indices is not None else batches

    def _make(self, is_indexed: bool, states: Mapping[int, States], workers: int | None) -> Any:
        working = object.__new__(plain_class(self._loader))
        members = vars(working)
        members.update(vars(self._loader), _iterator=None, _initial_iter_for_state_dict=False)
        members.update(options_for(self._loader, workers) if self.keeps_order else {})
        if is_indexed:
            members["sampler" if working.batch_sampler is None else "batch_sampler"] = self._sampler
        if working.num_workers > 0:
            answers = working.persistent_workers and not is_indexed
            if self._reports or answers:
                working.collate_fn = ReportingCollator(working.collate_fn, self._reports)
            start = WorkerInit(working.worker_init_fn, working.collate_fn, states, answers)
            working.worker_init_fn = start
        return working


def _fetch_directly(batches: Any) -> Iterator[Any]:
    """Over a map-style dataset, torch's `__next__` only adds a range for the profiler, which costs
    as much as following the loader does. So it is called only while a profiler runs, or while
    somebody has replaced it to watch."""
    kind, stock = type(batches), vars(dataloader)
    while True:
        is_watched = (
            type(step := kind.__next__) is not FunctionType or step.__globals__ is not stock
        )
        try:
            batch = (
                next(batches)
                if is_watched or profiler._is_profiler_enabled
                else batches._next_data()
            )
        except StopIteration:
            return
        yield batch


def options_for(loader: Any, workers: int | None) -> dict[str, Any]:
    """The attributes that make `loader` repeatable, with another count of `workers` if given."""
    options: dict[str, Any] = {"in_order": True}
    if workers is None:
        return options
    return options | {
        "num_workers": workers,
        "persistent_workers": False,
        "prefetch_factor": (loader.prefetch_factor or 2) if workers else None,
        "timeout": loader.timeout if workers else 0,
    }


def workers_keep_state(loader: Any, indices: object) -> bool:
    """Whether a batch depends on more than its indices and the global generators. New workers load
    `indices`, and the first of them does so twice. Draws from the loader's generator."""
    task = Task(indices, {"global": global_states(), "own": {}})
    working = WorkingCopy(copy.copy(loader), reports=False)
    first, *_, again = map(fingerprint, working.iterate([task] * (loader.num_workers + 1)))
    return first != again
