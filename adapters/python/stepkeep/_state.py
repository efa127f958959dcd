"""What an item is given to describe itself with, and to be restored from."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable
from ctypes import create_string_buffer, sizeof
from functools import cached_property
from typing import TYPE_CHECKING, Any

from . import _abi, _arrays
from ._abi import Role
from ._errors import StateMismatchError, UnsupportedError, raise_if
from ._views import Spec, Unstorable, View, spec_of

if TYPE_CHECKING:
    from ._loans import Loans
    from ._torch_tensors import TorchViews

Json = Any


def dump(value: Json) -> bytes:
    return json.dumps(value, separators=(",", ":"), allow_nan=False, check_circular=False).encode()


class State:
    """Collects an item's tensors: the live ones in a capture, the targets in a restore. It keeps
    their memory valid for as long as it lives."""

    def __init__(self, pointer: int, *, restoring: bool, loans: "Loans | None" = None) -> None:
        self._pointer = pointer
        self._restoring = restoring
        self._loans = loans
        self._views: list[View] = []
        self._torch: TorchViews | None = None
        self._tensor = _abi.Tensor(sizeof(_abi.Tensor))
        self._layout = self._tensor.view

    def describe(self, name: str, array: Any) -> View:
        try:
            if not _arrays.is_tensor(array):
                return _arrays.describe(array)
            if self._torch is None:
                from ._torch_tensors import TorchViews

                self._torch = TorchViews()
            return self._torch.describe(array)
        except Unstorable as reason:
            raise UnsupportedError(f"the tensor {name!r} {reason}") from None

    def add(self, name: str, array: Any, role: Role = Role.OTHER) -> None:
        view = self.describe(name, array)
        if self._restoring and _arrays.is_read_only(array):
            raise StateMismatchError(f"the array {name!r} is read-only; track a copy()")
        if "\0" in name:
            raise UnsupportedError(f"the name of the tensor {name!r} holds a NUL")
        self._views.append(view)
        tensor = self._tensor
        tensor.name = name.encode(errors="surrogatepass")
        tensor.view = view.layout
        self._layout.data = view.address
        tensor.role = role
        tensor.stream = view.stream
        if self._loans is not None:
            tensor.owner, tensor.release, tensor.has_changed = self._loans.lend(view.owner, role)
        raise_if(_abi.state_add(self._pointer, tensor))

    def set_value(self, value: Json) -> None:
        raise_if(_abi.state_set_value(self._pointer, dump(value)))

    def ignore(self, name: str) -> None:
        """In a restore: the saved tensor `name` has no use here."""
        raise_if(_abi.state_ignore(self._pointer, name.encode()))

    def write_back(self) -> None:
        """Completes the targets, once the library has filled what it can reach."""
        if self._torch is not None:
            self._torch.write_back()


class Saved:
    """An item as it was saved, verified. Valid during `check`."""

    def __init__(self, pointer: int, *, weights_only: bool) -> None:
        self._pointer = pointer
        self.weights_only = weights_only
        """Whether this is for `load_weights`, which has no value."""
        self.value: Json = json.loads(_abi.saved_value(pointer))

    @cached_property
    def specs(self) -> dict[str, Spec]:
        tensor = _abi.Tensor(sizeof(_abi.Tensor))
        specs = {}
        for index in range(_abi.saved_count(self._pointer)):
            raise_if(_abi.saved_describe(self._pointer, index, tensor))
            specs[tensor.name.decode()] = spec_of(tensor.view)
        return specs

    def spec(self, name: str) -> Spec:
        if name not in self.specs:
            raise StateMismatchError(f"a saved field refers to the absent tensor {name!r}")
        return self.specs[name]

    def read(self, name: str) -> bytes:
        size = self.spec(name).bytes
        out = create_string_buffer(size)
        raise_if(_abi.saved_read(self._pointer, list(self.specs).index(name), 0, out, size))
        return out.raw


class Item(ABC):
    """Translates one tracked object."""

    contract: Json = None
    """What must be equal on resume for the saved state to make sense."""

    @abstractmethod
    def capture(self, state: State) -> None:
        """Describes the live state, and changes nothing."""

    @abstractmethod
    def check(self, saved: Saved, targets: State) -> Callable[[], object]:
        """Adds a target for each saved tensor, and changes nothing live. Returns what completes
        the restore, once every item has passed and the targets are filled."""

    def parameters(self) -> dict[str, Any]:
        """The tensors that an optimizer may update, by name."""
        return {}
