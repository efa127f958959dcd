"""What training has changed in a loader's parts: a count of passes, a curriculum's difficulty, or
the order of a list that is shuffled in place. Caches and handles are left out.

States are plain values, as those of the generators are.
"""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache
from operator import is_
from typing import Any

import numpy as np
from torch.utils.data import DataLoader, Dataset, IterableDataset

from .._attributes import assignments, kinds
from .._attributes.changes import Exemptions
from .._codec.arrays import is_array
from ._parts import LONGEST_CONTAINER, members_of, parts_of

_ABSENT = object()
_SCALARS = (int, float, bool, str, type(None))
_LOADING = ("__getitem__", "__getitems__", "__iter__", "__next__", "__call__", "__len__")


class Changes:
    """Compares with the parts as they were when it was made."""

    def __init__(self, root: object, longest_order: int = 1 << 22) -> None:
        """A part with a `load_state_dict` looks after itself."""
        self._holders = {
            path: _Holder(part, longest_order)
            for path, part in parts_of(root, _keeps_state)
            if _has_own_attributes(part, path)
        }

    def get(self, *, with_orders: bool = False) -> dict[str, Any]:
        """Orders take time that grows with the data, and change only as a pass starts or ends."""
        state = {"scalars": self.scalars()}
        return state | {"orders": self._collect(_Holder.orders)} if with_orders else state

    def scalars(self) -> dict[str, Any]:
        scalars = {}
        for path, holder in self._holders.items():
            for name, value in holder.scalars():
                scalars[path + name] = value
        return scalars

    def seeds(self) -> dict[str, int]:
        """A program may draw them anew in each process, and yet a pass must keep its own."""
        return self._collect(_Holder.seeds)

    def _collect(self, values_of: Any) -> dict[str, Any]:
        pairs = self._holders.items()
        return {path + name: value for path, each in pairs for name, value in values_of(each)}

    def set(self, state: Mapping[str, Any], *, undoes_others: bool = True) -> None:
        for holder, name, value in self._to_set(state, "scalars", undoes_others):
            holder.put_scalar(name, value)
        for holder, name, value in self._to_set(state, "orders", undoes_others):
            holder.put_order(name, value)
        for holder, name, value in self._to_set(state, "seeds", False):
            holder.members[name] = value

    def _to_set(
        self, state: Mapping[str, Any], kind: str, undoes_others: bool
    ) -> Iterator[tuple["_Holder", str, Any]]:
        if kind not in state:
            return
        others = self._collect(getattr(_Holder, kind)) if undoes_others else {}
        for key, value in (dict.fromkeys(others, _ABSENT) | dict(state[kind])).items():
            path, dot, name = key.rpartition(".")
            if holder := self._holders.get(path + dot):
                yield holder, name, value


def _keeps_state(part: Any) -> bool:
    return hasattr(type(part), "load_state_dict")


def _has_own_attributes(part: Any, path: str) -> bool:
    kind = type(part)
    if kind is dict:  # One in a list is an example.
        return bool(part) and not path[:-1].rpartition(".")[2].isdigit()
    is_plain = hasattr(part, "__dict__") and not issubclass(kind, DataLoader)
    return is_plain and not kinds.is_of_a_framework(kind) and not _keeps_state(part)


class _Holder:
    def __init__(self, part: Any, longest_order: int) -> None:
        self.part, self.members = part, members_of(part)
        self._firsts = dict(self.members)
        self._contents = {name: _contents(each) for name, each in self._firsts.items()}
        self._kept: set[str] = set()  # Once state, always state: it may be back at its first value.
        self._is_flag: dict[str, bool] = {}
        # A map-style dataset's lists are its examples.
        has_examples = Dataset in type(part).__mro__ and IterableDataset not in type(part).__mro__
        self._sequences = {
            name: each.copy()
            for name, each in self._firsts.items()
            if _is_sequence(each) and len(each) <= longest_order
            if not has_examples and type(part) is not dict
        }

    def seeds(self) -> Iterator[tuple[str, int]]:
        for name, value in self.members.items():
            if type(value) is int and _is_name(name) and name.endswith("seed"):
                yield name, value

    def scalars(self) -> Iterator[tuple[str, Any]]:
        firsts = self._firsts
        for name, value in list(self.members.items()):
            if name in self._kept or (
                value is not firsts.get(name, _ABSENT) and self._is_new(name)
            ):
                value = value.item() if isinstance(value, np.number) else value
                if type(value) in _SCALARS:
                    self._kept.add(name)
                    yield name, value

    def _is_new(self, name: str) -> bool:
        """Whether the attribute has changed, and is state."""
        kind: type = type(self.part)
        value = self.members[name]
        first = self._firsts.get(name, _ABSENT if kind is dict else getattr(kind, name, None))
        if not (_is_name(name) and _is_scalar(value) and _is_scalar(first)) or value == first:
            return False
        if kinds.is_credential(name, value):
            return False
        if kind is dict:
            return not isinstance(value, bool | str) and not self._unsaved()
        if assignments.is_set_beside_a_clock(kind, name) and not _is_counted(kind, name):
            return False
        # Loading sets such a value to note what it has opened or fetched.
        is_note = first is None or isinstance(value, bool | str)
        if is_note and (_is_set_by_loading(kind, name) or self._is_signal_flag(name, value, first)):
            return False
        return _is_counted(kind, name) or not _is_key_of(kind, name, self._unsaved())

    def _is_signal_flag(self, name: str, value: Any, first: Any) -> bool:
        if name not in self._is_flag:
            (exemptions := Exemptions()).note_signal_handlers()
            self._is_flag[name] = exemptions.is_signal_flag(name, value, first)
        return self._is_flag[name]

    def _unsaved(self) -> frozenset[str]:
        """The attributes that have changed, and are no scalars."""
        return frozenset(
            name
            for name, value in self.members.items()
            if not _is_scalar(value)
            if value is not self._firsts.get(name) or _contents(value) != self._contents[name]
        )

    def put_scalar(self, name: str, value: Any) -> None:
        self._kept.add(name)
        if value is _ABSENT:
            value = self._firsts.get(name, getattr(type(self.part), name, _ABSENT))
        if value is _ABSENT:
            self.members.pop(name, None)
        else:
            self.members[name] = value

    def orders(self) -> Iterator[tuple[str, bytes]]:
        found = {}
        for name, first in self._sequences.items():
            with suppress(ValueError):
                found[name] = _permutation(first, self.members.get(name))
        # Another sequence of that length may have been shuffled along, and would no longer fit.
        others = (each for name, each in self.members.items() if name not in found)
        lengths = {len(each) for each in others if _is_sized(each)}
        for name, order in found.items():
            if order is not None and len(order) not in lengths:
                yield name, order.astype("<u4").tobytes()

    def put_order(self, name: str, saved: Any) -> None:
        first, live = self._sequences.get(name), self.members.get(name)
        if first is None or live is None or not _is_sequence(live):
            return
        order = np.arange(len(first)) if saved is _ABSENT else np.frombuffer(saved, "<u4")
        if len(order) == len(first) == len(live):
            live[:] = [first[at] for at in order.tolist()] if type(first) is list else first[order]


def _is_name(name: object) -> bool:
    return type(name) is str and "." not in name


def _is_scalar(value: Any) -> bool:
    return type(value) in _SCALARS or issubclass(type(value), np.number)


def _is_sequence(value: Any) -> bool:
    is_indices = type(value) is np.ndarray and value.ndim == 1 and value.dtype.kind in "iu"
    return (type(value) is list or (is_indices and value.flags.writeable)) and len(value) > 1


def _is_sized(value: Any) -> bool:
    return type(value) in (list, tuple) or (is_array(value) and value.ndim > 0)


def _contents(value: Any) -> object:
    """What shows that a container has been filled, at a cost that does not grow with it."""
    if not issubclass(type(value), kinds.CONTAINERS):
        return None
    members = value.values() if isinstance(value, dict) else value
    return len(value) if len(value) > LONGEST_CONTAINER else sorted(map(id, members))


def _permutation(first: Any, now: Any) -> Any:
    """Where each member of `now` was in `first`, or None if none has moved. Raises ValueError if
    they have other members."""
    if type(now) is not type(first) or len(now) != len(first):
        raise ValueError
    if all(map(is_, first, now)) if type(now) is list else np.array_equal(first, now):
        return None
    before, after = (
        np.array([hash(each) if type(each) in (int, str) else id(each) for each in members])
        if type(members) is list
        else members
        for members in (first, now)
    )
    order = np.empty(len(first), np.int64)
    order[after.argsort(kind="stable")] = before.argsort(kind="stable")
    if not np.array_equal(before[order], after):
        raise ValueError
    return order


def _is_counted(kind: type, name: str) -> bool:
    """Whether a method has `self.name += ...`, whose store follows no load of `self`."""
    return any(not each.is_to_self for _, each in assignments.assigners(kind, name))


def _is_key_of(kind: type, name: str, unsaved: frozenset[str]) -> bool:
    """Whether it says what a cache holds, such as the number of the open shard."""
    return any(
        code.co_name not in ("__init__", "__iter__") and not unsaved.isdisjoint(code.co_names)
        for code, _ in assignments.assigners(kind, name)
    )


@cache
def _is_set_by_loading(kind: type, name: str) -> bool:
    reached, waiting = set[str](), list(_LOADING)
    while waiting:
        reached.add(method := waiting.pop())
        for base in kind.__mro__:
            member = vars(base).get(method)
            member = member.fget if isinstance(member, property) else member
            waiting += assignments.names_in(member) - reached if callable(member) else ()
    return any(code.co_name in reached for code, _ in assignments.assigners(kind, name))
