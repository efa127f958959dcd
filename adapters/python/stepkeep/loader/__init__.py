"""A DataLoader that resumes in mid-epoch."""

import inspect
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

from torch.utils.data import DataLoader, IterableDataset

from .._binding.errors import InvalidUseError
from . import _loop
from ._callers import Call
from ._follow import cursor_of, is_loader
from ._patching import plain_class
from ._place import Place, report

__all__ = ["ResumableLoader"]

T = TypeVar("T")

_ARGUMENTS = inspect.signature(DataLoader.__init__).parameters.keys() - {"self", "shuffle"}


class ResumableLoader(DataLoader[T]):
    """A `DataLoader` whose place in the epoch is a `state_dict`.

    With a Checkpointer you do not need it: track your plain loader. It is for code that saves in
    another way, such as Lightning's own `.ckpt` files.

    ```python
    loader = stepkeep.ResumableLoader(DataLoader(dataset, batch_size=32, shuffle=True))
    state = loader.state_dict()  # In mid-epoch.
    loader.load_state_dict(state)  # The next loop gets the batches that the epoch had left.
    ```

    A batch counts as used once the loop has it, however far the workers have fetched ahead. It
    resumes by the same rules as a tracked plain loader, and either of the two opens what the other
    has saved.

    Args:
        loader: The loader whose arguments to copy.
        **changes: Arguments of `DataLoader` that override those of `loader`.

    Attributes:
        loader (DataLoader): The plain loader. Use it for a peek or an evaluation that should not
            move the place.

    Raises:
        InvalidUseError: `loader` has an `__iter__` of its own, which a copy would lack.
    """

    __slots__ = ("_place",)

    def __init__(self, loader: DataLoader[T], **changes: Any) -> None:
        if getattr(plain_class(loader), "__iter__", None) is not DataLoader.__iter__:
            raise InvalidUseError(
                "ResumableLoader needs a DataLoader that keeps torch's own __iter__, but got "
                f"{type(loader).__name__}{'. Track that as it is' if is_loader(loader) else ''}"
            )
        super().__init__(**_arguments_of(loader) | changes)
        self.loader = loader
        self._make_place()

    def _make_place(self) -> None:
        # The place holds a twin with the same attributes. Holding `self` would make a reference
        # cycle, which keeps a dropped loader's workers running.
        twin = object.__new__(DataLoader)
        twin.__dict__ = vars(self)
        self._place = cursor_of(twin)

    def end_epoch(self) -> None:
        """Drops the rest of the epoch, so that the next loop starts a new one.

        Call it if your loop ends an epoch before the loader has run out of batches.
        """
        self._place.end_epoch()

    def state_dict(self) -> dict[str, Any]:
        """Returns the place in the epoch, and the random state needed to go on from there."""
        return self._place.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Makes the next loop over this loader go on from a saved place.

        Args:
            state: What `state_dict` returned.

        Raises:
            StateMismatchError: `state` is not the state of a loader, or has a place that this one
                cannot find. The next loop raises it if the batches turn out to be others.
        """
        report(self._place.load_state_dict(state))

    # torch annotates its private iterator class here.
    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        return self._batches(Call.current())

    def _batches(self, call: Call) -> Iterator[Any]:
        # Starts with the first `next`: a resuming Lightning calls `iter` before `set_epoch`.
        yield from _loop.iterate(self._place, call)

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
    """The arguments that make an equal loader, less the ones that DataLoader derives from others."""
    if isinstance(loader.dataset, IterableDataset):
        derived = {"sampler", "batch_sampler"}
    elif loader.batch_size is None and loader.batch_sampler is not None:
        derived = {"sampler", "batch_size", "drop_last"}
    else:
        derived = {"batch_sampler"}
    return {name: getattr(loader, name) for name in _ARGUMENTS - derived}
