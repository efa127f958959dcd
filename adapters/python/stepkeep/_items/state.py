"""What an item is given to describe itself with, and to be restored from."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from ctypes import c_int64, c_uint64, c_void_p, cast, sizeof
from dataclasses import dataclass
from functools import cached_property
from itertools import repeat
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .._binding import abi
from .._binding.abi import Role, Sharing
from .._binding.bridge import catcher
from .._binding.errors import StateMismatchError, UnsupportedError, raise_if, take_error
from .._binding.views import Slice, Spec, Unstorable, View, spec_of
from .._codec import arrays
from .._codec.exchange import exchange
from .._codec.saved import SavedItem
from .._codec.structures import is_composite
from .._codec.tree import Encoder, Json, dump
from .reserved_memory import ReservedMemory

if TYPE_CHECKING:
    from .._codec.torch_tensors import TorchViews
    from .deferred import DeferredTensors

_STATE_ADD = cast(abi.state_add, c_void_p).value or 0

Descriptions = dict[str, tuple[object, abi.Tensor, int | None]]
"""By name: a tensor's fingerprint, its struct, and its CUDA device, for those that Python adds, such
as shards. Filling in a struct takes several times as long as seeing that the last one is right."""


def _block_of(name: str, array: Any) -> tuple[Any, Slice | None]:
    if not arrays.is_distributed(array):
        return array, None
    from .._codec.shards import block_of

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
        deferred: "DeferredTensors | None" = None,
        others: "Mapping[str, State] | None" = None,
    ) -> None:
        """`others` has what the items before this one have captured, by their names."""
        self._others = others or {}
        self._arrays: list[Any] = []
        self._names: set[str] = set()
        self._dtensors: dict[str, Any] = {}  # The targets that are such, by name.
        self.descriptions: Descriptions = {}
        self._earlier = earlier or {}
        self._pointer = pointer
        self._restoring = restoring
        self._deferred = deferred
        self._owners: list[object] = []

    @cached_property
    def _torch(self) -> "TorchViews":
        from .._codec.torch_tensors import TorchViews

        return TorchViews()

    def spec(self, name: str, array: Any) -> Spec:
        """The dtype and shape that `array` is saved with. A DTensor has the shape of the whole."""
        if arrays.has_local_parts(array):
            return Spec(str(array.dtype).removeprefix("torch."), tuple(array.shape))
        local, place = _block_of(name, array)
        spec = spec_of(self._describe(name, local).layout)
        return spec if place is None else Spec(spec.dtype, place.whole)

    def _describe(self, name: str, array: Any) -> View:
        try:
            is_tensor = arrays.is_tensor(array)
            return self._torch.describe(array) if is_tensor else arrays.describe(array)
        except Unstorable as reason:
            raise UnsupportedError(f"the tensor {name!r} {reason}") from None

    def add(self, name: str, array: Any, role: Role = Role.OTHER, run: Slice | None = None) -> None:
        """With `run`, `array` has one axis, and holds a whole's elements from one offset on."""
        self._arrays.append(array)
        if self._restoring and arrays.is_distributed(array):
            self._dtensors[name] = array
        if not arrays.has_local_parts(array):
            self._add(name, array, *_block_of(name, array), role, run)
            return
        from .._codec.shard_parts import slices_of

        with_values = not self._restoring and role in (Role.OPTIMIZER_STATE, Role.OTHER)
        try:
            for part_name, part, place in slices_of(array, name, with_values=with_values):
                self._add(part_name, array, part, place, role, None)
        except Unstorable as reason:
            raise UnsupportedError(f"the tensor {name!r} {reason}") from None

    def add_all(self, named: Mapping[str, Any], roles: Iterable[Role]) -> None:
        """As `add` for each. Plain tensors take no call of Python's."""
        names, given = tuple(named), tuple(named.values())
        self._arrays += given
        error = catcher.add_tensors(
            exchange(),
            _STATE_ADD,
            self._pointer,
            names,
            given,
            tuple(roles),
            lambda index: self._torch.stream_if_reachable(index),
            self._deferred.defer if self._deferred else None,
            self.add,
        )
        if error:
            raise take_error(error)

    def add_encoded(self, encoder: Encoder) -> None:
        """Adds the arrays of a tree, in which only parameters have a role."""
        roles = dict.fromkeys(encoder.parameters, Role.PARAMETER)
        self.add_all(encoder.arrays, map(roles.get, encoder.arrays, repeat(Role.OTHER)))

    def add_own(self, name: str, tensor: Any, role: Role) -> None:
        """For a tensor that only this rank and its replicas have, in an item that all share."""
        self._add(name, tensor, tensor, Slice(tuple(tensor.shape), (0,) * tensor.ndim), role, None)

    def _add(
        self, name: str, array: Any, local: Any, place: Slice | None, role: Role, run: Slice | None
    ) -> None:
        self._names.add(name)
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
        if self._deferred is not None:
            lent = array if owner is local else owner  # A DTensor counts its own versions.
            tensor.owner, tensor.release, tensor.has_changed = self._deferred.defer(lent, role)
        if run is None:
            error = abi.state_add(self._pointer, tensor)
        else:
            whole = (c_int64 * len(run.whole))(*run.whole)
            error = abi.state_add_flat(self._pointer, tensor, whole, len(whole), run.offset[0])
        if error:
            raise take_error(error)

    def _describe_afresh(
        self, name: str, array: Any, place: Slice | None
    ) -> tuple[abi.Tensor, object]:
        """Returns the struct, and what keeps its memory valid."""
        view = self._describe(name, array)
        if self._restoring and arrays.is_read_only(array):
            raise StateMismatchError(f"the array {name!r} is read-only; track a copy()")
        if "\0" in name:
            raise UnsupportedError(f"the name of the tensor {name!r} holds a NUL")
        tensor = abi.Tensor(sizeof(abi.Tensor), name.encode(errors="surrogatepass"), view.layout)
        tensor.view.data = view.address
        tensor.stream = view.stream
        if place is not None:
            tensor.whole, tensor.offset = ((c_int64 * len(each))(*each) for each in place)
        is_reusable = not self._restoring and view.owner is array and arrays.is_tensor(array)
        if is_reusable and (fingerprint := self._torch.fingerprint(array)):
            cuda_index = array.get_device() if array.is_cuda else None
            self.descriptions[name] = ((fingerprint, place), tensor, cuda_index)
        return tensor, view.owner

    def keep(self, owner: object) -> None:
        """Holds it for as long as the library may read the tensors."""
        self._owners.append(owner)

    def is_in_item(self, item: str, array: Any) -> bool:
        """Whether that item has just captured the same elements."""
        return item in self._others and _elements_of(array) in self._others[item]._elements

    @cached_property
    def _elements(self) -> set[object]:
        return set(map(_elements_of, self._arrays))

    def set_value(self, value: Json) -> None:
        raise_if(abi.state_set_value(self._pointer, dump(value)))

    def ignore(self, name: str) -> None:
        """In a restore: the saved tensor `name` has no use here."""
        raise_if(abi.state_ignore(self._pointer, name.encode()))

    def settle_parts(self, saved: SavedItem) -> None:
        """Ends a check. Of a DTensor that was saved as its ranks' parts, each rank needs only its
        own. Any plain values beside them are read and dropped, as some rank must take each tensor."""
        for name in saved.specs if self._dtensors else ():
            whole, mark, _ = name.rpartition("@")
            if not mark or whole not in self._dtensors:
                continue
            if name not in self._names:
                self.ignore(name)
            if whole in saved.specs and whole not in self._names:
                from .._codec.torch_tensors import allocate

                block, place = _block_of(whole, self._dtensors[whole])
                spare = allocate(Spec(saved.spec(whole).dtype, tuple(block.shape)), "cpu", None, {})
                self._add(whole, spare, spare, place, Role.OTHER, None)

    def write_back(self) -> None:
        """Completes the targets, once the library has filled what it can reach."""
        if "_torch" in vars(self):
            self._torch.write_back()


def _elements_of(array: Any) -> object:
    if not arrays.is_tensor(array) or is_composite(array) or arrays.has_local_parts(array):
        return id(array)
    local = arrays.local_part(array)
    return local.data_ptr(), local.shape, local.stride(), local.dtype


def digest_of(array: Any) -> int:
    """Of this rank's part. Raises UnsupportedError for an array that cannot be stored."""
    tensor, _owner = State(0)._describe_afresh("", arrays.local_part(array), None)
    digest = c_uint64()
    raise_if(abi.tensor_digest(tensor, digest))
    return digest.value


class Saved(SavedItem):
    """The saved item that `Item.check` is given."""

    def __init__(
        self,
        pointer: int,
        reserved: ReservedMemory,
        before_apply: list[Callable[[], object]],
        *,
        weights_only: bool,
    ) -> None:
        super().__init__(pointer)
        self.before_apply = before_apply
        """What to call once every item has passed, and before the first completes its restore."""
        self.reserved = reserved
        """The memory that this restore will fill. All of its items share the record."""
        self.weights_only = weights_only
        """Whether this is for `load_weights`, which has no value."""


@dataclass(frozen=True)
class RankChange:
    """What a per-rank item learns of a checkpoint that another count of ranks has saved."""

    saved_ranks: int
    ranks: int
    rank: int
    seed: int
    """A seed that differs by rank, item and saved state."""
    first: SavedItem
    """What rank 0 saved, valid during the call."""


class Item(ABC):
    """Translates one tracked object."""

    contract: Json = None
    """What must be equal on resume for the saved state to make sense."""

    identity: Json = None
    """What makes the run the same experiment. It is compared only with the run's own checkpoints,
    in the fields that both sides have."""

    is_optional = False
    """Whether a checkpoint may lack it: one that is empty is not saved, and is restored as empty."""

    sharing = Sharing.REPLICATED

    options: dict[str, Json] | None = None
    """What the program has chosen. A restore replaces it, unless the program has changed it."""

    optimizer_id: int | None = None
    """An id that an optimizer shares with its schedulers, as their rates are kept together."""

    kept: frozenset[str] = frozenset()
    """The options that the coming restore must leave as they are."""

    other_optimizers: Sequence[Any] = ()
    """Those that do a part of the tracked optimizer's work, and whose state this item holds."""

    tracked_as = ""
    """Its name in checkpoints."""

    holder: Any = None
    """For an item that a trainer's adapter makes: the object whose attributes may be state."""

    follows_the_loop = False
    """Whether it holds the loop's place in the data, and so gets `note_settings`, `note_step` and
    `note_epoch_end`."""

    @property
    def may_pack(self) -> bool:
        """Whether its long rows of numbers may become bytes. Partitioned values are merged."""
        return self.sharing != Sharing.PARTITIONED

    def may_be_weights(self, encoder: Encoder) -> bool:
        """Whether the NaN guard, an export or an average may take all of its tensors for weights.
        Its packed rows then stay in its value."""
        return self.tracked_as == "model" or bool(encoder.arrays)

    @abstractmethod
    def capture(self, state: State) -> None:
        """Describes the live state, and changes nothing."""

    @abstractmethod
    def check(self, saved: Saved, targets: State) -> Callable[[], object]:
        """Adds a target for each saved tensor, and changes nothing live. Returns what completes
        the restore, once every item has passed and the targets are filled."""

    def reshard(self, first: Callable[[], Any], change: RankChange) -> bool:
        """Replaces `check` if another count of ranks has saved. `first` reads what rank 0 saved.
        Returns whether the item goes on from there."""
        return False

    def contract_beside(self, weights: Path) -> Json:
        """The contract of weights that another library has saved, as its files beside them say."""
        return None

    def note_settings(self, name: str, settings: Mapping[str, Any]) -> None:  # noqa: B027
        """Called before a start or a restore."""

    def note_step(self, name: str, step: int) -> None:  # noqa: B027
        """Called before the step's end is reported."""

    def check_first_state(self) -> bool:
        """Raises if the first updates have made state that a resume could not put back. It is
        called at each step's end, until it returns that it has seen that state."""
        return True

    def note_epoch_end(self) -> None:  # noqa: B027
        """Called before the epoch's end is reported."""

    def parameters(self) -> dict[str, Any]:
        """The tensors that an optimizer may update, by name."""
        return {}

    def fixed(self) -> list[Any]:
        """The arrays and containers that a restore of this item may write to, whoever shares them."""
        return []
