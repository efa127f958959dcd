"""Items whose state is any tree: objects with a `state_dict`, dicts, and single arrays."""

from collections.abc import Callable, MutableMapping
from typing import Any

from ._abi import Role, Sharing
from ._arrays import is_instance, is_parameter
from ._errors import InvalidUseError, StateMismatchError
from ._state import Item, Saved, State
from ._targets import Targets
from ._tree import Encoder, decode


def _role(array: Any) -> Role:
    return Role.PARAMETER if is_parameter(array) else Role.OTHER


class TreeItem(Item):
    """State that `get` returns and `put` takes back. The saved tree may differ from the live one.
    `vet` raises for one that `put` could not take, before its arrays are filled."""

    def __init__(
        self,
        get: Callable[[], Any],
        put: Callable[[Any], object],
        vet: Callable[[Any], object] = lambda _: None,
    ) -> None:
        self._get = get
        self._put = put
        self._vet = vet

    def capture(self, state: State) -> None:
        encoder = Encoder()
        state.set_value(encoder.encode(self._get()))
        for name, array in encoder.arrays.items():
            state.add(name, array, _role(array))

    def check(self, saved: Saved, targets: State) -> Callable[[], object]:
        tree = self._get()
        encoder = Encoder()
        encoder.encode(tree)
        if saved.weights_only:
            for name, array in encoder.arrays.items():
                targets.add(name, array, _role(array))
        else:
            tree = decode(saved.value, Targets(saved, targets, encoder.arrays).resolve)
            self._vet(tree)
        return lambda: self._put(tree)

    def parameters(self) -> dict[str, Any]:
        encoder = Encoder()
        encoder.encode(self._get())
        return encoder.arrays


def require_dict(tree: Any) -> None:
    if not isinstance(tree, dict):
        raise StateMismatchError(f"a dict is live, but a {type(tree).__name__} was saved")


def dict_item(members: MutableMapping[Any, Any]) -> Item:
    def put(saved: dict[Any, Any]) -> None:
        members.clear()
        for key, value in saved.items():
            members[key] = value

    return TreeItem(lambda: dict(members), put, require_dict)


class ArrayItem(Item):
    """One array, which a restore fills in place."""

    def __init__(self, array: Any) -> None:
        self._array = array

    def capture(self, state: State) -> None:
        state.add("value", self._array, _role(self._array))

    def check(self, saved: Saved, targets: State) -> Callable[[], object]:
        self.capture(targets)
        return lambda: None

    def parameters(self) -> dict[str, Any]:
        return {"value": self._array}

    def fixed_arrays(self) -> list[Any]:
        return [self._array]


def stateful_item(value: Any) -> Item:
    if isinstance(value, type) or not (
        hasattr(value, "state_dict") and hasattr(value, "load_state_dict")
    ):
        raise InvalidUseError(
            f"a {type(value).__name__} cannot be restored in place; "
            "put it into a dict, or give it state_dict and load_state_dict"
        )
    if is_instance(value, "stepkeep.loader", "ResumableLoader"):
        item = TreeItem(value.state_dict, value.load_state_dict, value._check_state)
    else:
        item = TreeItem(value.state_dict, value.load_state_dict)
    if is_instance(value, "torch.utils.data", "DataLoader"):
        item.sharing = Sharing.PER_RANK
    return item
