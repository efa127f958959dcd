"""A module's parameters, and its names as they would be without wrappers."""

import re
from functools import cached_property
from itertools import repeat
from operator import attrgetter, contains
from types import FunctionType
from typing import Any

import torch
from torch.nn.modules import module as torch_module
from torch.nn.parallel import DataParallel, DistributedDataParallel

from .._binding.abi import Role
from .._codec.arrays import local_part

# How torch.compile and activation checkpointing hold a module. No other child has these names.
_WRAPPED = re.compile(r"(?<![^.])(_orig_mod|_checkpoint_wrapped_module)\.")
_PARALLEL = (DataParallel, DistributedDataParallel)
_SAVING = ("state_dict", "_save_to_state_dict")
_SAVING_HOOKS = ("_state_dict_hooks", "_state_dict_pre_hooks")


class ModuleIndex:
    def __init__(self, module: torch.nn.Module) -> None:
        self.parameters: dict[str, torch.Tensor] = {}
        # Where a child named "module" is a wrapped one, outermost first.
        self._parallel: list[str] = []
        self._buffers: dict[str, tuple[torch.nn.Module, str]] = {}
        self._modules: list[Any] = []
        self._entries: dict[str, torch.Tensor] = {}
        self._visit(module, "")

    def _visit(self, module: torch.nn.Module, prefix: str) -> None:
        self._modules.append(module)
        if type(module).__name__ == "_FabricModule":  # It has the wrapped module's state dict.
            module = module.get_submodule("_original_module")
        for name, parameter in module._parameters.items():
            if parameter is not None:
                key = prefix + name
                self.parameters[key] = self._entries[key] = parameter
        for name, buffer in module._buffers.items():
            self._buffers[prefix + name] = module, name
            if buffer is not None and name not in module._non_persistent_buffers_set:
                self._entries[prefix + name] = buffer
        for name, child in module._modules.items():
            if name == "module" and isinstance(module, _PARALLEL):
                self._parallel.append(prefix)
                self._visit(module.module, prefix)
            elif child is not None:
                own = _without_wrapped(f"{name}.") if "_" in name else f"{name}."
                self._visit(child, prefix + own)

    def stock_entries(self) -> dict[str, torch.Tensor] | None:
        """What `state_dict(keep_vars=True)` would give, under plain names. None unless only
        torch's own code would make that, of plain tensors."""
        tensors, members = self._entries.values(), list(map(vars, self._modules))
        is_stock = (
            all(map(_saves_as_torch_does, set(map(type, self._modules))))
            and not any(any(map(contains, members, repeat(name))) for name in _SAVING)
            and not any(any(map(attrgetter(name), self._modules)) for name in _SAVING_HOOKS)
            and {torch.Tensor, torch.nn.Parameter}.issuperset(map(type, tensors))
            and {torch.strided}.issuperset(map(attrgetter("layout"), tensors))
        )
        return self._entries if is_stock else None

    def buffers(self) -> dict[str, torch.Tensor | None]:
        return {name: owner._buffers[own] for name, (owner, own) in self._buffers.items()}

    def persistent_buffers(self) -> dict[str, torch.Tensor]:
        """Those that a state dict has."""
        return {
            name: buffer
            for name, (owner, own) in self._buffers.items()
            if (buffer := owner._buffers[own]) is not None
            and own not in owner._non_persistent_buffers_set
        }

    def buffer_shapes(self) -> dict[str, torch.Size]:
        return {
            name: each.shape
            for name, each in self.buffers().items()
            if each is not None and not (each.is_nested or torch.nn.parameter.is_lazy(each))
        }

    def set_buffer(self, name: str, tensor: torch.Tensor) -> None:
        owner, own = self._buffers[name]
        owner._buffers[own] = tensor

    def plain_name(self, key: str) -> str:
        key = _without_wrapped(key)
        for prefix in self._parallel:
            if key.startswith(prefix):
                key = prefix + key[len(prefix) :].removeprefix("module.")
        return key

    def role(self, name: str, tensor: torch.Tensor) -> Role:
        parameter = self.parameters.get(name)
        if parameter is None:  # A buffer, unless a hook has renamed it.
            parameter = self._by_address.get(address_of(tensor))
        if parameter is None:
            return Role.BUFFER
        return Role.PARAMETER if parameter.requires_grad else Role.FROZEN_PARAMETER

    @cached_property
    def _by_address(self) -> dict[int, torch.Tensor]:
        return {address: each for each in self.parameters.values() if (address := address_of(each))}


def _saves_as_torch_does(kind: type) -> bool:
    # `functools.wraps` copies a function's name and module, but not its globals.
    methods = (getattr(kind, name) for name in (*_SAVING, "get_extra_state"))
    return all(
        type(each) is FunctionType and each.__globals__ is vars(torch_module) for each in methods
    )


def _without_wrapped(key: str) -> str:
    return _WRAPPED.sub("", key) if key.startswith("_") or "._" in key else key


def address_of(tensor: torch.Tensor) -> int:
    try:
        is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter)
        return int((tensor if is_plain else local_part(tensor)).data_ptr())
    except (RuntimeError, ValueError):  # It has no memory of its own.
        return 0
