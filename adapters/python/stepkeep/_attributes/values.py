"""Encodes what an attribute holds, with the kinds of `$object` in docs/reference/format.md."""

import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from enum import Enum
from typing import Any, NamedTuple

from .._binding.errors import StateMismatchError, UnsupportedError
from .._codec import arrays
from .._codec.scalars import Kinds, has_only
from .._codec.structures import Builder, generator_access, is_record, type_name
from .._codec.tree import Encoder, Json, Path
from . import kinds


class _Mark(Enum):
    ABSENT = "absent"
    HANDLE = "handle"


ABSENT, HANDLE = _Mark.ABSENT, _Mark.HANDLE
_DEEPEST = 24  # New objects in each other. Each takes up to four of JSON's 128 levels.


class NewBuffer(NamedTuple):
    tensor: Any


class Changes(NamedTuple):
    """The members of a dict that differ from the program's, with ABSENT for those that are gone."""

    members: dict[Any, Any]


class NoStateError(Exception):
    """The value is a handle, or holds one."""


def node(kind: str, parts: Json = None, name: str = "") -> Json:
    return {"$object": {"kind": kind, "type": name, "parts": parts}}


class ValueEncoder(Encoder):
    def __init__(self, paths: Mapping[int, str], shared: set[int], *, packs: bool) -> None:
        """`paths` has the objects that the program has built, and `shared` the new ones that are
        known to occur twice. Both go by id."""
        super().__init__(packs=packs)
        self.repeated: set[int] = set()
        self.can_store: Callable[[Any], bool] = lambda _: True
        """Asked of each array that is new."""
        self.paths, self._shared = paths, shared
        self._seen: dict[int, tuple[int, Any]] = {}  # Each with its number.
        self._open: set[int] = set()

    @contextmanager
    def attempt(self) -> Iterator[None]:
        """Raises NoStateError for whatever cannot be stored, and then has collected nothing."""
        tables: list[dict[Any, Any]] = [self.arrays, self._first_names, self._seen, self._rows]
        counts = list(map(len, tables))
        try:
            yield
            if self.needing_live:
                raise NoStateError
        except (NoStateError, UnsupportedError):
            for table, count in zip(tables, counts, strict=True):
                while len(table) > count:
                    table.popitem()
            self.parameters &= self.arrays.keys()
            self.needing_live.clear()
            raise NoStateError from None

    def encode(self, value: Any, path: Path = ()) -> Json:
        if isinstance(value, _Mark):
            return node(value.value)
        if kinds.is_atom(value):
            if kinds.is_credential(path[-1], value):
                raise NoStateError
            is_text = arrays.is_instance(value, "numpy", "str_")
            return super().encode(str(value) if is_text else value, path)
        if type(value) is NewBuffer:
            return node("buffer", self.encode(value.tensor, path))
        key = id(value)
        if key in self.paths:
            return node("same", self.paths[key])
        if arrays.is_array(value):
            return self._encode_array(value, path)
        if key in self._open or len(self._open) > _DEEPEST:
            raise NoStateError
        if key in self._seen and not isinstance(value, tuple | frozenset):
            self.repeated.add(key)
            if key in self._shared:
                return node("shared", [self._seen[key][0]])
        number = len(self._seen)
        self._seen.setdefault(key, (number, value))
        self._open.add(key)
        try:
            encoded = self._encode_new(value, path)
        finally:
            self._open.discard(key)
        return node("shared", [number, encoded]) if key in self._shared else encoded

    def are_json(self, values: Collection[Any], names: Iterable[object] = ()) -> bool:
        if has_only(Kinds.JSON_NUMBER, values):
            return True
        return has_only(Kinds.JSON, values) and not kinds.has_credentials(values, names)

    def _encode_array(self, array: Any, path: Path) -> Json:
        if not self.can_store(array):
            raise NoStateError
        encoded = super().encode(array, path)
        is_parameter = arrays.is_instance(array, "torch.nn", "Parameter")
        return node("parameter", encoded) if is_parameter else encoded

    def _encode_new(self, value: Any, path: Path) -> Json:
        kind = type(value)
        if isinstance(value, (*kinds.CONTAINERS, tuple, frozenset)) or generator_access(value):
            return super().encode(value, path)
        if not kinds.can_enter(value) or kinds.is_dataset(value):
            raise NoStateError
        if is_record(kind) or not kinds.is_plain_class(kind):
            return super().encode(value, path)
        members = self.encode_members(kinds.members_of(value), path)
        return node("instance", members, type_name(kind))


class ValueBuilder(Builder):
    def __init__(self, find: Callable[[str], Any]) -> None:
        """`find` gives the object that the program has built at a path."""
        super().__init__()
        self._find = find
        self._shared: dict[int, Any] = {}

    def _builder_for(self, saved: Mapping[str, Any], parts: Any) -> Callable[[], Any]:
        kind = saved["kind"]
        if kind in ("absent", "handle"):
            return lambda: _Mark(kind)
        if kind == "same":
            return lambda: self._find(parts)
        if kind == "buffer":
            return lambda: NewBuffer(parts)
        if kind == "changes":
            return lambda: Changes(parts)
        if kind == "parameter":
            return lambda: _as_parameter(parts)
        if kind == "shared":
            if len(parts) > 1:
                self._shared[parts[0]] = parts[1]
            return lambda: self._shared[parts[0]]
        if kind == "instance":
            made = self._class(saved["type"], kinds.is_plain_class)
            return lambda: _instance(made, parts)
        return super()._builder_for(saved, parts)


def _as_parameter(tensor: Any) -> Any:
    if not arrays.is_tensor(tensor):
        raise StateMismatchError("a saved parameter is no tensor")
    # On the tensor, so that all the places that held one parameter get one again.
    if "_stepkeep_parameter" not in vars(tensor):
        made = sys.modules["torch"].nn.Parameter(tensor.detach(), tensor.requires_grad)
        tensor._stepkeep_parameter = made
    return tensor._stepkeep_parameter


def _instance(kind: Any, members: dict[str, Any]) -> Any:
    made = object.__new__(kind)
    for name, member in members.items():
        if name in kinds.slots_of(kind):
            object.__setattr__(made, name, member)
        else:
            vars(made)[name] = member
    return made
