"""Tensors that outlive the call that captured them, for `mode=overlap`."""

import itertools
from ctypes import CFUNCTYPE, c_bool, c_void_p, cast
from typing import Any

from ._abi import Role
from ._gate import Gate

_DEFERRED = (Role.PARAMETER, Role.FROZEN_PARAMETER, Role.OPTIMIZER_STATE)

# The tensors that the library holds, with their versions. It may release them on any thread and at
# any time, so that callback is C code alone, and never freed.
_lent: dict[int, tuple[Any, int]] = {}
_release = CFUNCTYPE(None, c_void_p)(_lent.pop)
_RELEASE = cast(_release, c_void_p).value
_owners = itertools.count(1)


def _has_changed(owner: int) -> bool:
    tensor, version = _lent[owner]
    return bool(tensor._version != version)


class Loans:
    """Lets the library copy torch's parameters and optimizer state after the call has returned."""

    def __init__(self, gate: Gate) -> None:
        self._has_changed = gate.callback(_has_changed, 1, c_bool)

    def lend(self, tensor: Any, role: Role) -> tuple[int | None, int | None, int | None]:
        """Returns a tensor's `owner`, `release` and `has_changed`."""
        if role not in _DEFERRED or not hasattr(tensor, "is_inference") or tensor.is_inference():
            return None, None, None
        owner = next(_owners)
        # An alias keeps the memory even if `.data` is assigned, and shares the version counter.
        _lent[owner] = (tensor.detach(), tensor._version)
        return owner, _RELEASE, self._has_changed
