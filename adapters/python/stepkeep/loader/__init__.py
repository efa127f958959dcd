"""A DataLoader that resumes in mid-epoch."""

import inspect
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

from torch.utils.data import DataLoader, IterableDataset

from .._binding.errors import InvalidUseError
from . import _loop
from ._follow import cursor_of, is_loader
from ._patching import plain_class
from ._place import Place, report

__all__ = ["ResumableLoader"]

T = TypeVar("T")

_ARGUMENTS = inspect.signature(DataLoader.__init__).parameters.keys() - {"self", "shuffle"}


class ResumableLoader(DataLoader[T]):
    """Stands in for `loader`. Once tracked, it resumes with the batches that its epoch had left.

    A batch counts as used when the loop has it, however far the workers have fetched ahead. Used
    batches are not loaded again, except from an IterableDataset or with `replay`, which is for
    datasets that keep state in their workers. `changes` override the arguments of `loader`, which
    stays at hand as an attribute, for a peek or an evaluation that is not to count.
    """

    __slots__ = ("_place",)

    def __init__(self, loader: DataLoader[T], *, replay: bool = False, **changes: Any) -> None:
        if getattr(plain_class(loader), "__iter__", None) is not DataLoader.__iter__:
            raise InvalidUseError(
                "ResumableLoader needs a DataLoader that keeps torch's own __iter__, but got "
                f"{type(loader).__name__}{'. Track that as it is' if is_loader(loader) else ''}"
            )
        super().__init__(**_arguments_of(loader) | changes)
        if self.num_workers > 0 and not getattr(self, "in_order", True):
            raise InvalidUseError("with in_order=False, the order never repeats and cannot resume")
        self.loader = loader
        self.replay = replay
        self._make_place()

    def _make_place(self) -> None:
        # It follows a twin with the same attributes. A cycle would keep dropped workers running.
        twin = object.__new__(DataLoader)
        twin.__dict__ = vars(self)
        self._place = cursor_of(twin, wrapper=twin)

    def end_epoch(self) -> None:
        """Gives up the rest of the pass, for a loop that ends its epochs without exhausting it."""
        self._place.end_epoch()

    def state_dict(self) -> dict[str, Any]:
        return self._place.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        report(self._place.load_state_dict(state))

    # torch annotates its private iterator class here.
    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        return _loop.iterate(self._place)

    def __getstate__(self) -> dict[str, Any]:
        """A copy has a place of its own, and no workers."""
        return vars(self) | {"_place": self.state_dict()}

    def __setstate__(self, members: dict[str, Any]) -> None:
        vars(self).update(members)
        self._make_place()
        self.load_state_dict(vars(self).pop("_place"))

    def _stepkeep_place(self) -> Place:
        return self._place


def _arguments_of(loader: DataLoader[Any]) -> dict[str, Any]:
    """Those that make an equal loader, less the ones that DataLoader derives from others."""
    if isinstance(loader.dataset, IterableDataset):
        derived = {"sampler", "batch_sampler"}
    elif loader.batch_size is None and loader.batch_sampler is not None:
        derived = {"sampler", "batch_size", "drop_last"}
    else:
        derived = {"batch_sampler"}
    return {name: getattr(loader, name) for name in _ARGUMENTS - derived}
