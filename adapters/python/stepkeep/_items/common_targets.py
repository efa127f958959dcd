"""`load_weights(strict=False)`. The library refuses names that only one side has, so it is given
only the targets that are saved, and is told to ignore the other saved tensors."""

from collections.abc import Collection
from contextlib import suppress
from typing import Any

from .._binding.abi import Role, Sharing
from .._binding.views import Slice
from .._codec.arrays import is_tensor, local_part
from .state import State


class CommonTargets(State):
    def __init__(self, pointer: int, saved_names: Collection[str]) -> None:
        super().__init__(pointer, restoring=True)
        self._saved_names = saved_names
        self._common: dict[str, Any] = {}
        self._unsaved: dict[str, tuple[Any, Role, Slice | None]] = {}

    def add(self, name: str, array: Any, role: Role = Role.OTHER, run: Slice | None = None) -> None:
        if name in self._saved_names:
            self._common[name] = array
            super().add(name, array, role, run)
        else:
            self._unsaved[name] = (array, role, run)

    def finish(self, sharing: Sharing) -> None:
        """Once the item has added all of its tensors."""
        # One stage of a pipeline may well have nothing to load.
        if self._common or sharing == Sharing.PARTITIONED:
            for name in self._saved_names:
                if name not in self._common:
                    self.ignore(name)
        else:  # Nothing would be loaded, so the library is to refuse, and to suggest a `rename`.
            for name, target in self._unsaved.items():
                super().add(name, *target)
            self._unsaved.clear()

    def missing(self, excluded: list[str]) -> list[str]:
        """Adds the unsaved names to those that the library has reported. A tensor that is tied to
        a loaded one has been loaded too."""
        kept = set(excluded)
        loaded = {_identity(array) for name, array in self._common.items() if name not in kept}
        unsaved = self._unsaved.items()
        return excluded + [name for name, (array, *_) in unsaved if _identity(array) not in loaded]


def _identity(array: Any) -> object:
    with suppress(RuntimeError, ValueError):  # It has no memory of its own.
        if is_tensor(array) and (address := local_part(array).data_ptr()):
            return array.device, address, array.shape
    return id(array)
