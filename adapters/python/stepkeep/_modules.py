"""A torch module: its state dict's tensors under their own names, and the rest as the value."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn.parallel import DataParallel, DistributedDataParallel

from ._abi import Role
from ._errors import StateMismatchError, UnsupportedError
from ._state import Item, Saved, State
from ._targets import Targets
from ._tree import Encoder, decode

_EXTRA_STATE = "_extra_state"
# The children through which torch.compile and activation checkpointing hold a module.
_WRAPPED = ("_orig_mod", "_checkpoint_wrapped_module")


class _Outline:
    """A module's parameters, and its names as they would be without wrappers."""

    def __init__(self, module: torch.nn.Module) -> None:
        self.parameters: dict[str, torch.Tensor] = {}
        self._prefixes: dict[str, str] = {}
        self._visit(module, "", "")

    def _visit(self, module: torch.nn.Module, prefix: str, plain: str) -> None:
        if prefix != plain:
            self._prefixes[prefix] = plain
        for name, parameter in module._parameters.items():
            if parameter is not None:
                self.parameters[plain + name] = parameter
        for name, child in module._modules.items():
            if child is None:
                continue
            is_wrapped = name in _WRAPPED or (
                name == "module" and isinstance(module, DataParallel | DistributedDataParallel)
            )
            self._visit(child, f"{prefix}{name}.", plain if is_wrapped else f"{plain}{name}.")

    def plain_name(self, key: str) -> str:
        end = len(key) if self._prefixes else 0
        while end := key.rfind(".", 0, max(end - 1, 0)) + 1:
            if key[:end] in self._prefixes:
                return self._prefixes[key[:end]] + key[end:]
        return key

    def role(self, name: str, tensor: torch.Tensor) -> Role:
        parameter = self.parameters.get(name)
        if parameter is None:  # A buffer, unless a hook has renamed it.
            parameter = self._by_storage().get(_storage(tensor))
        if parameter is None:
            return Role.BUFFER
        return Role.PARAMETER if parameter.requires_grad else Role.FROZEN_PARAMETER

    def _by_storage(self) -> dict[int | None, torch.Tensor]:
        if not hasattr(self, "_storages"):
            self._storages = {_storage(each): each for each in self.parameters.values()}
            self._storages.pop(None, None)
        return self._storages


def _storage(tensor: torch.Tensor) -> int | None:
    try:
        return tensor.data_ptr() or None
    except (RuntimeError, ValueError):  # It has none, and is refused when it is described.
        return None


class ModuleItem(Item):
    def __init__(self, module: torch.nn.Module) -> None:
        self._module = module

    def capture(self, state: State) -> None:
        _, tensors, extras = self._add_tensors(state)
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
        # Its tensors are the live ones, which torch does not copy onto themselves. The call is
        # for extra state and hooks. The library has compared the names.
        return lambda: self._module.load_state_dict(state_dict, strict=False)

    def parameters(self) -> dict[str, Any]:
        return _Outline(self._module).parameters

    def _add_tensors(
        self, state: State
    ) -> tuple[dict[str, Any], set[str], dict[str, tuple[str, Any]]]:
        """Returns the state dict, the names added, and each other entry's key and value."""
        outline = _Outline(self._module)
        state_dict = self._module.state_dict()
        tensors, extras = set(), {}
        for key, value in state_dict.items():
            name = outline.plain_name(key)
            if isinstance(value, torch.Tensor) and not name.endswith(_EXTRA_STATE):
                state.add(name, value, outline.role(name, value))
                tensors.add(name)
            else:
                extras[name] = (key, value)
        return state_dict, tensors, extras


def _saved_extras(
    saved: Saved, targets: State, tensors: set[str], extras: dict[str, tuple[str, Any]]
) -> dict[str, Any]:
    value = {} if saved.value is None else saved.value
    if not isinstance(value, dict):
        raise StateMismatchError("a module is live, but something else was saved")
    value = {name: entry for name, entry in value.items() if name not in tensors}
    for side, names in (("live", extras.keys() - value), ("saved", value.keys() - extras)):
        if names:
            raise StateMismatchError(f"only the {side} module has {', '.join(sorted(names))}")
    encoder = Encoder("state_dict()", taken=tensors)
    encoder.encode({name: live for name, (_, live) in extras.items()})
    result: dict[str, Any] = decode(value, Targets(saved, targets, encoder.arrays).resolve)
    return result
