"""What an item is given to describe itself with, and to be restored from."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable
from ctypes import c_int64, create_string_buffer, sizeof
from functools import cached_property
from typing import TYPE_CHECKING, Any

from . import _abi, _arrays
from ._abi import Role, Sharing
from ._claims import Claims
from ._errors import StateMismatchError, UnsupportedError, raise_if, take_error
from ._views import Slice, Spec, Unstorable, View, spec_of

if TYPE_CHECKING:
    from ._loans import Loans
    from ._torch_tensors import TorchViews

Json = Any


def dump(value: Json) -> bytes:
    return json.dumps(value, separators=(",", ":"), allow_nan=False, check_circular=False).encode()


Descriptions = dict[str, tuple[object, _abi.Tensor, int | None]]
"""By name: a tensor's fingerprint, its struct, and its CUDA device. Filling in a struct takes
several times as long as seeing that the last save's is still right."""


def _block_of(name: str, array: Any) -> tuple[Any, Slice | None]:
    if not _arrays.is_distributed(array):
        return array, None
    from ._shards import block_of

    try:
        return block_of(array)
    except Unstorable as reason:
        raise UnsupportedError(f"the tensor {name!r} {reason}") from None


class State:
    """Collects an item's tensors: the live ones in a capture, the targets in a restore. It keeps
    their memory valid for as long as it lives."""

    def __init__(
        self,
        pointer: int,
        *,
        restoring: bool = False,
        earlier: Descriptions | None = None,
        loans: "Loans | None" = None,
    ) -> None:
        self.descriptions: Descriptions = {}
        self._earlier = earlier or {}
        self._pointer = pointer
        self._restoring = restoring
        self._loans = loans
        self._owners: list[object] = []

    @cached_property
    def _torch(self) -> "TorchViews":
        from ._torch_tensors import TorchViews

        return TorchViews()

    def spec(self, name: str, array: Any) -> Spec:
        """As it would be saved: for a DTensor, that of the whole."""
        local, place = _block_of(name, array)
        spec = spec_of(self._describe(name, local).layout)
        return spec if place is None else Spec(spec.dtype, place.whole)

    def _describe(self, name: str, array: Any) -> View:
        try:
            is_tensor = _arrays.is_tensor(array)
            return self._torch.describe(array) if is_tensor else _arrays.describe(array)
        except Unstorable as reason:
            raise UnsupportedError(f"the tensor {name!r} {reason}") from None

    def add(self, name: str, array: Any, role: Role = Role.OTHER) -> None:
        local, place = _block_of(name, array)
        earlier = self._earlier.get(name)
        if earlier is not None and earlier[0] == (self._torch.fingerprint(local), place):
            _, tensor, cuda_index = self.descriptions[name] = earlier
            if cuda_index is not None:
                tensor.stream = self._torch.stream(cuda_index)
            owner: object = local
        else:
            tensor, owner = self._describe_afresh(name, local, place)
        self._owners.append(owner)
        tensor.role = role
        if self._loans is not None:
            lent = array if owner is local else owner  # A DTensor counts its own versions.
            tensor.owner, tensor.release, tensor.has_changed = self._loans.lend(lent, role)
        if error := _abi.state_add(self._pointer, tensor):
            raise take_error(error)

    def _describe_afresh(
        self, name: str, array: Any, place: Slice | None
    ) -> tuple[_abi.Tensor, object]:
        """Returns the struct, and what keeps its memory valid."""
        view = self._describe(name, array)
        if self._restoring and _arrays.is_read_only(array):
            raise StateMismatchError(f"the array {name!r} is read-only; track a copy()")
        if "\0" in name:
            raise UnsupportedError(f"the name of the tensor {name!r} holds a NUL")
        tensor = _abi.Tensor(sizeof(_abi.Tensor), name.encode(errors="surrogatepass"), view.layout)
        tensor.view.data = view.address
        tensor.stream = view.stream
        if place is not None:
            tensor.whole, tensor.offset = ((c_int64 * len(each))(*each) for each in place)
        is_direct = view.owner is array and _arrays.is_tensor(array)
        if is_direct and (fingerprint := self._torch.fingerprint(array)):
            cuda_index = array.get_device() if array.is_cuda else None
            self.descriptions[name] = ((fingerprint, place), tensor, cuda_index)
        return tensor, view.owner

    def set_value(self, value: Json) -> None:
        raise_if(_abi.state_set_value(self._pointer, dump(value)))

    def ignore(self, name: str) -> None:
        """In a restore: the saved tensor `name` has no use here."""
        raise_if(_abi.state_ignore(self._pointer, name.encode()))

    def write_back(self) -> None:
        """Completes the targets, once the library has filled what it can reach."""
        if "_torch" in vars(self):
            self._torch.write_back()


class Saved:
    """An item as it was saved, verified. Valid during `check`."""

    def __init__(self, pointer: int, claims: Claims, *, weights_only: bool) -> None:
        self._pointer = pointer
        self.claims = claims
        """Shared by the items of one restore."""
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

    sharing = Sharing.REPLICATED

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

    def fixed(self) -> list[Any]:
        """The arrays and containers that a restore of this item may write to, whoever shares them."""
        return []
