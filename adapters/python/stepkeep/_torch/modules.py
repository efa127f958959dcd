"""A torch module: its state dict's tensors under their own names, and the rest as the value."""

import inspect
import warnings
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch

from .._binding.errors import StateMismatchError, UnsupportedError
from .._codec.tree import Encoder, decode
from .._items.state import Item, Saved, State
from .._items.targets import Targets
from .adapters import adapter_contract
from .module_index import ModuleIndex, address_of

_EXTRA_STATE = "_extra_state"

Tensors = dict[str, torch.Tensor]
Extras = dict[str, tuple[str, Any]]
"""The entries that are no weights, each with its key in the state dict."""


class ModuleItem(Item):
    def __init__(self, module: torch.nn.Module) -> None:
        self._module = module
        self._count = 0  # Of its tensors, at the last capture.
        self.contract = adapter_contract(module)

    def capture(self, state: State) -> None:
        _, tensors, extras = self._add_tensors(state)
        if len(tensors) != self._count and adapter_contract(self._module) != self.contract:
            warnings.warn(
                "stepkeep: the module's adapters have changed since it was tracked, so a resume "
                "cannot check their settings; track it after adding them",
                stacklevel=1,
            )
        self._count = len(tensors)
        if not tensors and not extras:
            raise UnsupportedError(
                "the module shows no tensors, so its checkpoint would be empty; "
                "register its members as modules, parameters and buffers"
            )
        if extras:
            encoder = Encoder("state_dict()", taken=tensors)
            state.set_value(encoder.encode({name: value for name, (_, value) in extras.items()}))
            for name, array in encoder.arrays.items():
                state.add(name, array)

    def check(self, saved: Saved, targets: State) -> Callable[[], object]:
        state_dict, tensors, extras = self._add_tensors(targets)
        if saved.weights_only:
            for name in saved.specs:
                if _EXTRA_STATE in name:
                    targets.ignore(name)
        else:
            for name, value in _saved_extras(saved, targets, tensors, extras).items():
                state_dict[extras[name][0]] = value
        is_inference = any(tensor.is_inference() for tensor in tensors.values())
        # The library compares the names. A module's own method may lack the argument.
        lenient = {"strict": False} if _takes_strict(self._module.load_state_dict) else {}

        def load() -> None:
            # For extra state and hooks. The tensors are the live ones, which torch does not copy
            # onto themselves.
            with torch.inference_mode() if is_inference else nullcontext():
                self._module.load_state_dict(state_dict, **lenient)

        return load

    def parameters(self) -> dict[str, Any]:
        return ModuleIndex(self._module).parameters

    def fixed(self) -> list[Any]:
        tensors = [*self._module.parameters(), *self._module.buffers()]
        return [tensor for tensor in tensors if address_of(tensor)]

    def _add_tensors(self, state: State) -> tuple[dict[str, Any], Tensors, Extras]:
        """Returns the state dict, and its entries under their plain names."""
        index = ModuleIndex(self._module)
        state_dict = self._module.state_dict()
        tensors, extras = {}, {}
        for key, value in state_dict.items():
            name = index.plain_name(key)
            if isinstance(value, torch.Tensor) and not name.endswith(_EXTRA_STATE):
                state.add(name, value, index.role(name, value))
                tensors[name] = value
            else:
                extras[name] = (key, value)
        return state_dict, tensors, extras


def _takes_strict(load: Callable[..., object]) -> bool:
    parameters = inspect.signature(load).parameters.values()
    return any(each.name == "strict" or each.kind is each.VAR_KEYWORD for each in parameters)


def _saved_extras(saved: Saved, targets: State, tensors: Tensors, extras: Extras) -> dict[str, Any]:
    value = {} if saved.value is None else saved.value
    if not isinstance(value, dict):
        raise StateMismatchError("a module is live, but something else was saved")
    value = {name: entry for name, entry in value.items() if name not in tensors}
    for side, names in (("live", extras.keys() - value), ("saved", value.keys() - extras)):
        if names:
            raise StateMismatchError(f"only the {side} module has {', '.join(sorted(names))}")
    encoder = Encoder("state_dict()", taken=tensors)
    encoder.encode({name: live for name, (_, live) in extras.items()})
    chosen = Targets(saved, targets, encoder.arrays, fill_live=False)
    result: dict[str, Any] = decode(value, chosen.resolve)
    return result
