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
from ._workers import Reporting, Start, Task, end_promptly_when_collected


def is_torchdata(loader: object) -> bool:
    return is_instance(loader, "torchdata.stateful_dataloader", "StatefulDataLoader")


def can_be_fed(loader: object) -> bool:
    """Whether it is a DataLoader with no iteration of its own design."""
    owner = next((each for each in plain_class(loader).__mro__ if "__iter__" in vars(each)), None)
    name = getattr(owner, "__name__", "")
    return owner is DataLoader or (is_torchdata(loader) and name == "StatefulDataLoader")


class _Relay:
    """A sampler that can be replaced under persistent workers."""

    indices: Iterable[Any] = ()

    def __iter__(self) -> Iterator[Any]:
        return iter(self.indices)


class Feed:
    def __init__(self, loader: Any, *, reports: bool) -> None:
        """With `reports`, a worker's batch comes as a `_workers.Report`."""
        self._loader, self._reports = loader, reports
        self._relay = _Relay()
        self._persistent: Any = None

    @property
    def is_running(self) -> bool:
        return self._persistent is not None

    def close(self) -> None:
        self._persistent = None

    def start_workers(self, indices: Iterable[Any] | None) -> None:
        """Persistent ones draw a seed as they start, which an unbroken run has drawn earlier."""
        with Generators(self._loader).preserved():
            self.iterate(indices)

    def iterate(self, indices: Iterable[Any] | None) -> Iterator[Any]:
        """`indices` take the place of the sampler, unless the dataset is a stream."""
        self._relay.indices = indices or ()
        feed = self._persistent if self.is_running else self._make(is_indexed=indices is not None)
        with starting_workers(feed):
            batches: Iterator[Any] = iter(feed)
        end_promptly_when_collected(batches)
        if feed.persistent_workers:
            self._persistent = feed
        if is_torchdata(self._loader):
            self._loader._iterator = batches  # So that its own `state_dict` stays right.
        return batches

    def _make(self, is_indexed: bool) -> Any:
        feed = object.__new__(plain_class(self._loader))
        members = vars(feed)
        members.update(vars(self._loader), _iterator=None, _initial_iter_for_state_dict=False)
        if is_indexed:
            members["sampler" if feed.batch_sampler is None else "batch_sampler"] = self._relay
        if feed.num_workers > 0:
            if self._reports:
                feed.collate_fn = Reporting(feed.collate_fn)
            feed.worker_init_fn = Start(feed.worker_init_fn, feed.collate_fn, {})
        return feed


def workers_keep_state(loader: Any, indices: object) -> bool:
    """Whether a batch depends on more than its indices and the global generators. New workers load
    `indices`, and the first of them does so twice. Draws from the loader's generator."""
    task = Task(indices, {"global": global_states(), "own": {}})
    feed = Feed(copy.copy(loader), reports=False)
    first, *_, again = map(fingerprint, feed.iterate([task] * (loader.num_workers + 1)))
    return first != again


def warn_of_lost_workers() -> None:
    warnings.warn(
        "persistent workers lost their state with the earlier process, so a dataset that draws or "
        "counts in them will not resume exactly; set persistent_workers=False",
        stacklevel=2,
    )
