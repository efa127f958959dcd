"""Tensors that outlive the call that captured them, for `mode=overlap` and `trainable_only`."""

import itertools
from collections.abc import Callable
from ctypes import CFUNCTYPE, c_bool, c_void_p, cast
from typing import Any

from .._binding.abi import Role
from .._binding.bridge import Bridge

_DEFERRED = (Role.PARAMETER, Role.FROZEN_PARAMETER, Role.OPTIMIZER_STATE)

# The tensors that the library holds, with their versions. It may release them on any thread and at
# any time, so that callback is C code alone, and never freed.
_held: dict[int, tuple[Any, int]] = {}
_release = CFUNCTYPE(None, c_void_p)(_held.pop)
_RELEASE = cast(_release, c_void_p).value or 0
_owners = itertools.count(1)


def _has_changed(owner: int) -> bool:
    tensor, version = _held[owner]
    return bool(tensor._version != version)


class DeferredTensors:
    """Lets the library read torch's parameters and optimizer state after the call has returned."""

    def __init__(self, bridge: Bridge, may_defer: Callable[[Role], bool]) -> None:
        self._may_defer = may_defer
        self._has_changed = bridge.callback(_has_changed, 1, c_bool) or 0

    def defer(self, tensor: Any, role: Role) -> tuple[int, int, int]:
        """Returns a tensor's `owner`, `release` and `has_changed`, or zeros to have it copied now."""
        is_deferred = role in _DEFERRED and self._may_defer(role)
        if not is_deferred or not hasattr(tensor, "is_inference") or tensor.is_inference():
            return 0, 0, 0
        owner = next(_owners)
        # An alias keeps the memory even if `.data` is assigned, and shares the version counter.
        _held[owner] = (tensor.detach(), tensor._version)
        return owner, _RELEASE, self._has_changed
