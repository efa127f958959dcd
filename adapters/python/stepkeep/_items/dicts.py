"""A tracked dict. It has no `load_state_dict`, and its program may well have names of its own for
the members, so it is restored in place at every depth."""

from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, MutableMapping
from typing import Any

from .._codec.scalars import Kinds, has_only
from .._codec.structures import is_record
from .objects import TreeItem, require_dict
from .reserved_memory import ReservedMemory
from .state import Saved, State

_CONTAINERS = (dict, OrderedDict, Counter, defaultdict, list, set, deque, bytearray)


class DictItem(TreeItem):
    fills_live_arrays = True

    def __init__(self, members: MutableMapping[Any, Any]) -> None:
        super().__init__(lambda: dict(members), members.update, require_dict)
        self._members = members

    def check(self, saved: Saved, targets: State) -> Callable[[], object]:
        tree = self._saved_tree(saved, targets)
        return lambda: _refill_members(self._members, tree(), saved.reserved)

    def fixed(self) -> list[Any]:
        return [self._members]


def _refill_members(
    live: MutableMapping[Any, Any], saved: dict[Any, Any], reserved: ReservedMemory
) -> None:
    before = dict(live)
    live.clear()
    if type(live) is dict and has_only(Kinds.SCALAR, saved.values()):
        live.update(saved)
        return
    for key, member in saved.items():
        live[key] = _refilled(before.get(key), member, reserved)


def _refilled(live: Any, saved: Any, reserved: ReservedMemory) -> Any:
    """`live` with the saved contents if it can take them, and else `saved`."""
    if live is saved or not _are_alike(live, saved) or not reserved.take_container(live):
        return saved
    if is_mutable_record(live):
        _refill_members(vars(live), vars(saved), reserved)
    elif isinstance(live, dict):
        _refill_members(live, saved, reserved)
    elif isinstance(live, set):
        live.clear()
        live.update(saved)
    else:
        elements = saved
        if not has_only(Kinds.SCALAR, live):
            elements = [_refilled(*pair, reserved) for pair in zip(live, saved, strict=False)]
            elements += list(saved)[len(elements) :]
        if isinstance(live, tuple):
            return (
                tuple.__new__(type(live), elements)
                if hasattr(live, "_fields")
                else type(live)(elements)
            )
        live.clear()
        live.extend(elements)
    return live


def is_mutable_record(value: Any) -> bool:
    is_frozen = getattr(getattr(type(value), "__dataclass_params__", None), "frozen", False)
    return is_record(type(value)) and hasattr(value, "__dict__") and not is_frozen


def _are_alike(live: Any, saved: Any) -> bool:
    return (
        (type(live) in _CONTAINERS or isinstance(live, tuple) or is_mutable_record(live))
        and type(live) is type(saved)
        and getattr(live, "maxlen", None) == getattr(saved, "maxlen", None)
        and getattr(live, "default_factory", None) is getattr(saved, "default_factory", None)
    )
