"""A module's parameters, and its names as they would be without wrappers."""

import re
from functools import cached_property

import torch
from torch.nn.parallel import DataParallel, DistributedDataParallel

from .._binding.abi import Role
from .._codec.arrays import local_part

# How torch.compile and activation checkpointing hold a module. No other child has these names.
_WRAPPED = re.compile(r"(?<![^.])(_orig_mod|_checkpoint_wrapped_module)\.")
_PARALLEL = (DataParallel, DistributedDataParallel)


class ModuleIndex:
    def __init__(self, module: torch.nn.Module) -> None:
        self.parameters: dict[str, torch.Tensor] = {}
        # Where a child named "module" is a wrapped one, outermost first.
        self._parallel: list[str] = []
        self._buffers: dict[str, tuple[torch.nn.Module, str]] = {}
        self._visit(module, "")

    def _visit(self, module: torch.nn.Module, prefix: str) -> None:
        if type(module).__name__ == "_FabricModule":  # It has the wrapped module's state dict.
            module = module.get_submodule("_original_module")
        for name, parameter in module._parameters.items():
            if parameter is not None:
                self.parameters[prefix + name] = parameter
        for name in dict(module._buffers.items()):  # Those of a scripted module are no dict.
            self._buffers[prefix + name] = module, name
        for name, child in module._modules.items():
            if name == "module" and isinstance(module, _PARALLEL):
                self._parallel.append(prefix)
                self._visit(module.module, prefix)
            elif child is not None:
                self._visit(child, prefix + _without_wrapped(f"{name}."))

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


def _without_wrapped(key: str) -> str:
    return _WRAPPED.sub("", key) if key.startswith("_") or "._" in key else key


def address_of(tensor: torch.Tensor) -> int:
    try:
        return int(local_part(tensor).data_ptr())
    except (RuntimeError, ValueError):  # It has no memory of its own.
        return 0
