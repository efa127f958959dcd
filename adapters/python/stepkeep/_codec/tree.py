"""Python values as JSON, without pickle. What JSON lacks becomes an object with a `$` key.

A value comes back with the type that it had, or is refused.
"""

import base64
import math
import re
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Collection, Container, Iterable, Mapping
from dataclasses import dataclass
from datetime import date, datetime, timedelta
from pathlib import PosixPath
from typing import Any

from .._binding.errors import StateMismatchError, UnsupportedError
from .._binding.views import Unstorable
from .arrays import has_local_parts, is_array, is_distributed, is_instance, local_part
from .scalars import FEWEST_PACKED, Kinds, Packed, has_only, pack, unpack
from .structures import NEEDS_LIVE, Builder, is_composite, take_apart, type_name
from .text import Json, dump

__all__ = ["DEEPEST", "Encoder", "Json", "Path", "decode", "dump", "encode_value", "show"]

Decoders = dict[str, Callable[[Any], Any]]
Path = tuple[object, ...]

DEEPEST = 128
_SMALL = range(-(2**63), 2**64)
_SURROGATE = re.compile("[\ud800-\udfff]")
_SEQUENCES: dict[type, str] = {tuple: "$tuple", set: "$set", frozenset: "$frozenset"}
_MAPPINGS: dict[type, str] = {OrderedDict: "$ordered_dict", Counter: "$counter"}
_FACTORIES = {kind.__name__: kind for kind in (int, float, str, list, dict, set)}


def show(path: Path) -> str:
    return "".join(f"[{key!r}]" for key in path[:12]) + ("..." if path[12:] else "")


def _to_text(data: bytes | bytearray) -> str:
    return base64.b64encode(data).decode()


def _name_of(path: Path) -> str:
    return ".".join(map(str, path)) or "value"


def _advice(value: object) -> str:
    for base in (str, int, float, tuple, list, dict):
        if isinstance(value, base):
            return f"convert it with {base.__name__}()"
    return "convert it to plain values, or list its item in `skip`"


class Encoder:
    """Turns values into JSON, and collects their arrays under names made from their paths."""

    def __init__(
        self, subject: str = "state", taken: Container[str] = (), *, packs: bool = False
    ) -> None:
        """With `packs`, long rows of numbers become bytes. Then call `place_rows` at the end."""
        self._subject, self._taken, self._packs = subject, taken, packs
        self._tensor_type = getattr(sys.modules.get("torch"), "Tensor", ())
        self._strided = getattr(sys.modules.get("torch"), "strided", None)
        self.clear()

    def clear(self) -> None:
        """Forgets all that it has collected."""
        self.arrays: dict[str, Any] = {}
        self.parameters: set[str] = set()
        """The names of the arrays that are parameters."""
        self.has_renamed = False
        """Whether an array has found its name taken."""
        self.objects: dict[str, Any] = {}
        """The objects that are stored as their parts, by path."""
        self.needing_live: dict[str, str] = {}
        """For each object that a restore cannot make: what must be live then, and where it is."""
        self._first_names: dict[int, str] = {}
        self._rows: dict[int, Packed] = {}

    def adopt(self, arrays: dict[str, Any], first_names: dict[int, str]) -> None:
        """Starts with these arrays. `first_names` has the first name of each, by its id."""
        self.arrays, self._first_names = arrays, first_names

    def place_rows(self, *, as_tensors: bool) -> None:
        """Adds the packed rows to `arrays`, or else leaves their bytes in the value."""
        for row in self._rows.values():
            row.place(self._collect if as_tensors else None)

    def encode(self, value: Any, path: Path = ()) -> Json:
        kind = type(value)
        if value is None or kind is bool:
            return value
        if kind is int:
            return value if value in _SMALL else {"$int": hex(value)}
        if kind is float:
            return value if math.isfinite(value) else {"$float": str(value)}
        if kind is str:
            is_unicode = value.isascii() or not _SURROGATE.search(value)
            return value if is_unicode else {"$str": _to_text(value.encode(errors="surrogatepass"))}
        is_plain = kind is self._tensor_type and value.layout is self._strided
        if is_plain or (is_array(value) and not is_composite(value)):
            return self.refer(value, _name_of(path))
        if len(path) > DEEPEST:
            raise self._refusal(path, f"is nested deeper than {DEEPEST} levels, or holds itself")
        if kind is dict:
            return self.encode_members(value, path)
        if kind is list:
            return self._elements(value, path)
        if kind in _SEQUENCES:
            return {_SEQUENCES[kind]: self._elements(value, path)}
        if kind in _MAPPINGS:
            return {_MAPPINGS[kind]: self.encode_members(value, path)}
        return self._encode_rare(value, path)

    def encode_members(self, members: Mapping[Any, Any], path: Path = ()) -> Json:
        if has_only(Kinds.JSON_TEXT, members):
            if self.are_json(members.values(), members):
                return dict(members)
            return {key: self.encode(value, (*path, key)) for key, value in members.items()}
        if packed := self._packed(members.items(), path):
            return {"$dict": packed}
        pairs = [
            [self.encode(key, (*path, "key")), self.encode(value, (*path, key))]
            for key, value in members.items()
        ]
        return {"$dict": pairs}

    def _elements(self, values: Collection[Any], path: Path) -> Json:
        if packed := self._packed(values, path):
            return packed
        if self.are_json(values):
            return list(values)
        return [self.encode(value, (*path, index)) for index, value in enumerate(values)]

    def _packed(self, values: Collection[Any], path: Path) -> Json:
        if not self._packs or len(values) < FEWEST_PACKED:
            return None
        row = pack(values, _name_of(path))
        if row is None:
            return None
        self._rows[len(self._rows)] = row
        return row.node

    def are_json(self, values: Collection[Any], names: Iterable[object] = ()) -> bool:
        """Whether `encode` would return each as it is. `names` are their keys, if they have any."""
        return has_only(Kinds.JSON, values)

    def _encode_rare(self, value: Any, path: Path) -> Json:
        kind = type(value)
        if kind in (bytes, bytearray):
            return {f"${kind.__name__}": _to_text(value)}
        if kind is complex:
            return {"$complex": self._elements((value.real, value.imag), path)}
        if kind is range:
            return {"$range": self._elements((value.start, value.stop, value.step), path)}
        if kind is deque:
            return {"$deque": [self._elements(value, path), value.maxlen]}
        if kind is defaultdict and value.default_factory in _FACTORIES.values():
            factory = value.default_factory.__name__
            return {"$default_dict": [factory, self.encode_members(value, path)]}
        if kind is PosixPath:
            return {"$path": self.encode(str(value), path)}
        if is_instance(value, "numpy", "generic") and value.dtype.kind in "biufc":
            return {"$numpy": [value.dtype.name, _to_text(value.tobytes())]}
        if is_instance(value, "torch", "Size"):
            return {"$torch_size": list(value)}
        if is_instance(value, "torch", "dtype") or is_instance(value, "torch", "device"):
            return {f"$torch_{kind.__name__}": str(value).removeprefix("torch.")}
        if kind in (date, datetime):
            return {f"${kind.__name__}": value.isoformat()}
        if kind is timedelta:
            return {"$timedelta": [value.days, value.seconds, value.microseconds]}
        if parts := take_apart(value):
            return self._encode_object(value, parts.kind, parts.members, path)
        raise self._refusal(
            path,
            f"is a {kind.__module__}.{kind.__qualname__}, which cannot be stored without pickle; "
            + _advice(value),
        )

    def _encode_object(self, value: Any, kind: str, members: Any, path: Path) -> Json:
        place, name = ascii(path), type_name(type(value))
        self.objects.setdefault(place, value)
        saved: dict[str, Json] = {"kind": kind, "type": name}
        if kind in (*NEEDS_LIVE, "generator"):
            saved["at"] = place
        if kind in NEEDS_LIVE or (kind == "tensor_subclass" and not _is_trusted(value)):
            needed = place if kind == "stateful" else name
            self.needing_live[needed] = f"{self._subject}{show(path)} is a {type(value).__name__}"
        # One level deeper, so that an object which holds itself meets the limit of depth.
        return {"$object": saved | {"parts": self.encode(members, (*path, "parts"))}}

    def _collect(self, array: Any, name: str) -> str:
        if not name.isprintable():
            name = ascii(name)
        while name in self.arrays or name in self._taken or name == "__metadata__":
            name, self.has_renamed = name + "'", True
        self.arrays[name] = array
        return name

    def refer(self, array: Any, name: str) -> Json:
        """Collects `array` under `name`, or a name like it that is free."""
        name = self._collect(array, name)
        is_tensor = isinstance(array, self._tensor_type)
        reference: Json = {"$tensor" if is_tensor else "$array": name}
        if (first := self._first_names.setdefault(id(array), name)) != name:
            reference["same_as"] = first
        if not is_tensor:
            return reference
        if not array.is_cpu:
            reference["device"] = array.device.type
        if array.requires_grad and array.is_leaf:
            reference["parameter"] = True
            self.parameters.add(name)
        if is_distributed(array):
            reference["sharded"] = [getattr(each, "dim", None) for each in array.placements]
            if has_local_parts(array):
                reference["local"] = _describe_local(array, name)
                if not _is_trusted(local := array._local_tensor):
                    found = f"{name} of {self._subject} holds a {type(local).__name__}"
                    self.needing_live[type_name(type(local))] = found
            elif local_part(array) is not array._local_tensor:
                reference["wrapped"] = True
        return reference

    def _refusal(self, path: Path, reason: str) -> UnsupportedError:
        return UnsupportedError(f"{self._subject}{show(path)} {reason}")


def _describe_local(tensor: Any, name: str) -> Json:
    from .shard_parts import describe

    try:
        return describe(tensor, name)
    except Unstorable as reason:
        raise UnsupportedError(f"the tensor {name!r} {reason}") from None


def _is_trusted(tensor: Any) -> bool:
    from .composite_tensors import is_trusted

    return is_trusted(type(tensor))


def _no_arrays(reference: Json) -> None:
    raise ValueError(f"no array can be at {reference}")


def decode(
    value: Json,
    resolve: Callable[[Json], Any] = _no_arrays,
    build: Callable[[Json, Any], Any] | None = None,
    *,
    torch: bool = True,
) -> Any:
    """`resolve` is given each `{"$tensor": name}` and `{"$array": name}`, and `build` each
    `$object` with its parts. Without `torch`, its sizes come back as tuples, and its dtypes and
    devices as text."""
    decoders = _DECODERS if torch else _DECODERS | _WITHOUT_TORCH
    try:
        return _Decoder(resolve, build or Builder(lenient=True), decoders).decode(value)
    except (ValueError, TypeError, LookupError, AttributeError) as error:
        raise StateMismatchError(f"a saved value cannot be read: {error!r}") from error


@dataclass
class _Decoder:
    resolve: Callable[[Json], Any]
    build: Callable[[Json, Any], Any]
    decoders: Decoders

    def decode(self, node: Json) -> Any:
        if type(node) is list:
            is_flat = has_only(Kinds.SCALAR, node)
            return node.copy() if is_flat else [self.decode(element) for element in node]
        if type(node) is not dict:
            return node
        if "$tensor" in node or "$array" in node:
            return self.resolve(node)
        if "$object" in node:
            return self.build(node["$object"], self.decode(node["$object"]["parts"]))
        if "$numbers" in node:
            return unpack(node["$numbers"], self.resolve)
        if len(node) == 1 and (tag := next(iter(node))) in self.decoders:
            return self.decoders[tag](self.decode(node[tag]))
        if has_only(Kinds.SCALAR, node.values()):
            return node.copy()
        return {key: self.decode(member) for key, member in node.items()}


def _module(name: str) -> Any:
    __import__(name)
    return sys.modules[name]


def _torch_dtype(name: str) -> Any:
    dtype = vars(_module("torch"))[name]
    if not is_instance(dtype, "torch", "dtype"):
        raise ValueError(f"{name} is no dtype")
    return dtype


_WITHOUT_TORCH: Decoders = {"$torch_size": tuple, "$torch_device": str, "$torch_dtype": str}
_DECODERS: Decoders = {
    **{tag: kind for kind, tag in (_SEQUENCES | _MAPPINGS).items()},
    "$dict": dict,
    "$float": float,
    "$path": PosixPath,
    "$date": date.fromisoformat,
    "$datetime": datetime.fromisoformat,
    "$timedelta": lambda parts: timedelta(*parts),
    "$bytes": base64.b64decode,
    "$bytearray": lambda text: bytearray(base64.b64decode(text)),
    "$str": lambda text: base64.b64decode(text).decode(errors="surrogatepass"),
    "$int": lambda digits: int(digits, 16),
    "$complex": lambda parts: complex(*parts),
    "$range": lambda parts: range(*parts),
    "$deque": lambda parts: deque(*parts),
    "$default_dict": lambda parts: defaultdict(_FACTORIES[parts[0]], parts[1]),
    "$numpy": lambda parts: _module("numpy").frombuffer(base64.b64decode(parts[1]), parts[0])[0],
    "$torch_size": lambda lengths: _module("torch").Size(lengths),
    "$torch_device": lambda name: _module("torch").device(name),
    "$torch_dtype": _torch_dtype,
}


def encode_value(value: Any, subject: str) -> Json:
    """Encodes a value for the manifest, and so refuses arrays."""
    encoder = Encoder(subject)
    encoded = encoder.encode(value)
    for name in encoder.arrays:
        raise UnsupportedError(f"{subject} holds the array {name!r}; use its item() or tolist()")
    for found in encoder.needing_live.values():
        raise UnsupportedError(f"{found}; track it as an item of its own")
    return encoded
