"""Items whose state is any tree: objects with a `state_dict`, and single arrays."""

from collections.abc import Callable
from functools import partial
from typing import Any

from .._binding.abi import Role
from .._binding.errors import StateMismatchError
from .._codec.arrays import can_be_made, is_parameter
from .._codec.structures import Builder
from .._codec.template import Template
from .._codec.tree import Encoder, Json, decode
from .live_objects import LiveObjects
from .state import Item, Saved, State
from .targets import Targets


def _role(array: Any) -> Role:
    return Role.PARAMETER if is_parameter(array) else Role.OTHER


class TreeItem(Item):
    """State that `get` returns and `put` takes back. The saved tree may differ from the live one.
    `vet` raises for one that `put` could not take, before its arrays are filled."""

    fills_live_arrays = False

    def __init__(
        self,
        get: Callable[[], Any],
        put: Callable[[Any], object],
        vet: Callable[[Any], object] = lambda _: None,
    ) -> None:
        self._get = get
        self._put = put
        self._vet = vet
        self._live_objects = LiveObjects()
        self._template = Template()

    def capture(self, state: State) -> None:
        value, encoder = self._encode(self._get())
        self._live_objects.require_restorable(encoder)
        encoder.place_rows(as_tensors=not self.may_be_weights(encoder))
        state.set_value(value)
        state.add_encoded(encoder)

    def _encode(self, tree: Any) -> tuple[Json, Encoder]:
        # Whatever restores it into an optimizer looks for plain arrays in its groups.
        is_optimizers = isinstance(tree, dict) and "param_groups" in tree
        encoder = Encoder(packs=self.may_pack and not is_optimizers)
        return self._template.encode(encoder, tree), encoder

    def check(self, saved: Saved, targets: State) -> Callable[[], object]:
        tree = self._saved_tree(saved, targets)
        return lambda: self._put(tree())

    def _saved_tree(self, saved: Saved, targets: State) -> Callable[[], Any]:
        """Returns what gives the tree, once the targets are filled."""
        live = self._get()
        _, encoder = self._encode(live)
        if saved.weights_only:
            targets.add_encoded(encoder)
            return lambda: live
        chosen = Targets(saved, targets, encoder.arrays, fill_live=self.fills_live_arrays)
        builder = Builder(encoder.objects)
        read = partial(decode, saved.value, chosen.resolve, builder)
        self._vet(tree := read())
        return partial(builder.finish, tree, read)

    def parameters(self) -> dict[str, Any]:
        return self._encode(self._get())[1].arrays

    def fixed(self) -> list[Any]:
        """`put` may copy into its own arrays, so no other item may fill and keep them."""
        arrays = self.parameters().values()
        return [each for each in arrays if can_be_made(each) and not is_parameter(each)]


def require_dict(tree: Any) -> None:
    if not isinstance(tree, dict):
        raise StateMismatchError(
            f"a dict is tracked, but a {type(tree).__name__} was saved under that name"
        )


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

    def fixed(self) -> list[Any]:
        return [self._array]


def stateful_item(value: Any) -> Item | None:
    is_stateful = hasattr(value, "state_dict") and hasattr(value, "load_state_dict")
    if isinstance(value, type) or not is_stateful:
        return None
    item = TreeItem(value.state_dict, value.load_state_dict)
    item.holder = value
    return item
