"""A copy of a DataLoader that does its work, so that the user's own stays as it is."""

import copy
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

from torch.utils.data import DataLoader

from .._codec.arrays import is_instance
from ._fingerprint import fingerprint
from ._patching import plain_class
from ._randomness import Generators, global_states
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

    @property
    def is_running(self) -> bool:
        return self._persistent is not None

    def close(self) -> None:
        self._persistent = None

    def start_workers(self, indices: Iterable[Any] | None) -> None:
        """Starts persistent workers without the draw that an unbroken run has made earlier."""
        with Generators(self._loader).preserved():
            self.iterate(indices)

    def iterate(self, indices: Iterable[Any] | None) -> Iterator[Any]:
        """`indices` take the place of the sampler, unless the dataset is a stream."""
        self._sampler.indices = indices or ()
        working = (
            self._persistent if self.is_running else self._make(is_indexed=indices is not None)
        )
        with starting_workers(working):
            batches: Iterator[Any] = iter(working)
        end_promptly_when_collected(batches)
        if working.persistent_workers:
            self._persistent = working
        if is_torchdata(self._loader):
            self._loader._iterator = batches  # So that its own `state_dict` stays right.
        return batches

    def _make(self, is_indexed: bool) -> Any:
        working = object.__new__(plain_class(self._loader))
        members = vars(working)
        members.update(vars(self._loader), _iterator=None, _initial_iter_for_state_dict=False)
        if is_indexed:
            members["sampler" if working.batch_sampler is None else "batch_sampler"] = self._sampler
        if working.num_workers > 0:
            if self._reports:
                working.collate_fn = ReportingCollator(working.collate_fn)
            working.worker_init_fn = WorkerInit(working.worker_init_fn, working.collate_fn, {})
        return working


def workers_keep_state(loader: Any, indices: object) -> bool:
    """Whether a batch depends on more than its indices and the global generators. New workers load
    `indices`, and the first of them does so twice. Draws from the loader's generator."""
    task = Task(indices, {"global": global_states(), "own": {}})
    working = WorkingCopy(copy.copy(loader), reports=False)
    first, *_, again = map(fingerprint, working.iterate([task] * (loader.num_workers + 1)))
    return first != again


def warn_of_lost_workers() -> None:
    warnings.warn(
        "persistent workers lost their state with the earlier process, so a dataset that draws or "
        "counts in them will not resume exactly; set persistent_workers=False",
        stacklevel=2,
    )
