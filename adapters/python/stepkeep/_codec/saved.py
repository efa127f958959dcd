"""A saved item's value and tensors, as the library hands them over."""

import json
from collections.abc import Callable
from ctypes import byref, create_string_buffer, sizeof
from functools import cached_property
from importlib.util import find_spec
from typing import Any, Literal

from .._binding import abi
from .._binding.bridge import Bridge
from .._binding.errors import NotFoundError, StateMismatchError, UnsupportedError, raise_if
from .._binding.views import Spec, Unstorable, spec_of
from . import arrays
from .scalars import AS_BYTES
from .structures import Builder
from .tree import Json, decode

Framework = Literal["torch", "numpy"]


class SavedItem:
    """A verified item of a checkpoint. It is valid for as long as the library's pointer."""

    def __init__(self, pointer: int, bridge: Bridge | None = None) -> None:
        """`bridge` carries Ctrl-C, outside a call that already does."""
        self._pointer, self._bridge = pointer, bridge
        self.value: Json = json.loads(abi.saved_value(pointer))

    @cached_property
    def specs(self) -> dict[str, Spec]:
        tensor = abi.Tensor(sizeof(abi.Tensor))
        view, pointer, specs = tensor.view, byref(tensor), {}
        for index in range(abi.saved_count(self._pointer)):
            raise_if(abi.saved_describe(self._pointer, index, pointer))
            specs[tensor.name.decode()] = spec_of(view)
        return specs

    def references(self) -> dict[str, Json]:
        """How the value refers to each of its arrays."""
        found: dict[str, Json] = {}
        decode(
            self.value,
            lambda reference: found.update({_name(reference): reference}),
            lambda _, parts: None,
            torch=False,
        )
        return found

    def spec(self, name: str) -> Spec:
        if name not in self.specs:
            raise StateMismatchError(f"a saved field refers to the absent tensor {name!r}")
        return self.specs[name]

    def read(self, name: str) -> bytes:
        out = create_string_buffer(self.spec(name).bytes)
        self.read_into(name, out)
        return out.raw

    def read_row(self, name: str) -> "memoryview[Any]":
        """A tensor that holds a packed row, or its types."""
        spec = self.spec(name)
        formats: dict[str, Any] = {dtype: each for each, dtype in arrays.BUFFER_DTYPES.items()}
        if spec.dtype not in formats or len(spec.shape) != 1:
            raise StateMismatchError(f"the saved tensor {name!r} is {spec}, and no row of numbers")
        row: memoryview[Any] = memoryview(bytearray(spec.bytes)).cast(formats[spec.dtype])
        self.read_into(name, arrays.describe(row).address)
        return row

    def read_into(self, name: str, address: object) -> None:
        size = self.spec(name).bytes
        given = (self._pointer, self.indices[name], 0, address, size)
        if self._bridge is None:
            raise_if(abi.saved_read(*given))
        else:
            self._bridge.call(abi.saved_read, given, [])

    def tie_group(self, name: str) -> int:
        """A number that is equal for tensors that are tied."""
        self.spec(name)
        return int(abi.saved_tie(self._pointer, self.indices[name]))

    @cached_property
    def indices(self) -> dict[str, int]:
        return {name: index for index, name in enumerate(self.specs)}


class NewArrays:
    """Reads a saved item into new arrays in host memory. Tied tensors become one object."""

    def __init__(
        self,
        saved: SavedItem,
        framework: Framework | None,
        read_many: Callable[[dict[int, int]], None] | None = None,
    ) -> None:
        """`read_many` fills many arrays at once, from their addresses by the tensors' indices. With
        it, only what `tree` and `by_name` return is sure to be filled."""
        self._saved, self._read_many = saved, read_many
        self._unfilled: dict[int, int] = {}
        self._framework = framework
        self._uses_torch = framework == "torch" or (framework is None and bool(find_spec("torch")))
        self._made: dict[int, Any] = {}
        self._in_tree: dict[str, Any] = {}

    def by_name(self, references: dict[str, Json]) -> dict[str, Any]:
        """`references` are those of the whole item."""
        for name in self._saved.specs:
            if AS_BYTES in references.get(name, ()):
                raise NotFoundError(f"{name!r} is a list of numbers; read the item without `names`")
        found = {
            name: self.resolve(references.get(name) or {"$tensor": name})
            for name in self._saved.specs
        }
        self._fill()
        return found

    def tree(self) -> Any:
        """The value, with the tensors that it does not refer to beside its members."""
        builder = Builder(lenient=True, with_torch=self._uses_torch)

        def build(saved: Json, parts: Any) -> Any:
            self._fill()
            return builder(saved, parts)

        value = decode(self._saved.value, self.resolve, build, torch=self._uses_torch)
        names = [name for name in self._saved.specs if name not in self._in_tree]
        rest = {name: self.resolve({"$tensor": name}) for name in names}
        self._fill()
        if value is None or not rest:
            return rest if value is None else value
        return rest | (value if isinstance(value, dict) else {"$value": value})

    def resolve(self, reference: Json) -> Any:
        name = _name(reference)
        if name in self._in_tree:  # The saved item may be closed by now.
            return self._in_tree[name]
        if AS_BYTES in reference:
            return self._in_tree.setdefault(name, self._saved.read_row(name))
        if local := reference.get("local"):  # Each part has one row for each block.
            label, first = next(iter(local.items()))
            parts = {key: f"{name}@{label}.{key}" for key in first["parts"]}
            return {key: self.resolve({"$tensor": each}) for key, each in parts.items()}
        group = self._saved.tie_group(name)
        if group not in self._made:
            as_tensor = self._uses_torch and ("$tensor" in reference or self._framework == "torch")
            try:
                self._made[group] = self.tensor(name) if as_tensor else self._array(name)
            except Unstorable as reason:
                raise UnsupportedError(f"the saved tensor {name!r} {reason}") from None
        return self._in_tree.setdefault(name, self._made[group])

    def tensor(self, name: str) -> Any:
        tensor = self._allocate_tensor(self._saved.spec(name), "cpu", None, {})
        self._read_soon(name, tensor.data_ptr())
        return tensor

    @cached_property
    def _allocate_tensor(self) -> Callable[..., Any]:
        from .torch_tensors import allocate

        return allocate

    def _array(self, name: str) -> Any:
        spec = self._saved.spec(name)
        # NumPy has no bfloat16, which is the upper half of a float32.
        array = arrays.allocate(Spec("uint16", spec.shape) if spec.dtype == "bfloat16" else spec)
        if spec.dtype != "bfloat16":
            self._read_soon(name, array.ctypes.data)
            return array
        self._saved.read_into(name, array.ctypes.data)
        wide = array.astype("uint32")
        wide <<= 16
        return wide.view("float32")

    def _read_soon(self, name: str, address: int) -> None:
        if self._read_many is None:
            self._saved.read_into(name, address)
        else:
            self._unfilled[self._saved.indices[name]] = address

    def _fill(self) -> None:
        if self._read_many is not None and self._unfilled:
            self._read_many(self._unfilled)
            self._unfilled = {}


def _name(reference: Json) -> str:
    return str(reference.get("$tensor", reference.get("$array")))
