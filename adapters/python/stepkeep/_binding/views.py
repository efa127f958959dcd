"""An array of any framework, as the library needs to see it."""

import math
from ctypes import c_int64
from functools import lru_cache
from typing import Any, NamedTuple

from . import abi

# DLPack's code, bits and lanes, by the name that torch and NumPy share.
DTYPES = {
    "bool": (6, 8, 1),
    **{f"int{bits}": (0, bits, 1) for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": (1, bits, 1) for bits in (8, 16, 32, 64)},
    **{f"float{bits}": (2, bits, 1) for bits in (16, 32, 64)},
    "bfloat16": (4, 16, 1),
    "complex64": (5, 64, 1),
    "float8_e4m3fn": (10, 8, 1),
    "float8_e4m3fnuz": (11, 8, 1),
    "float8_e5m2": (12, 8, 1),
    "float8_e5m2fnuz": (13, 8, 1),
    "float8_e8m0fnu": (14, 8, 1),
    "float4_e2m1fn_x2": (17, 4, 2),
}
_DTYPE_NAMES = {numbers: name for name, numbers in DTYPES.items()}

Shape = tuple[int, ...]


class Unstorable(Exception):
    """Says what is wrong with an array. Whoever knows its name makes an error of it."""


class Spec(NamedTuple):
    dtype: str
    shape: Shape

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"

    @property
    def element_bytes(self) -> int:
        _, bits, lanes = DTYPES[self.dtype]
        return bits * lanes // 8

    @property
    def bytes(self) -> int:
        return self.element_bytes * math.prod(self.shape)


class Slice(NamedTuple):
    """Says that an array is a block of a larger one, whose other blocks other ranks have."""

    whole: Shape
    offset: Shape


class View(NamedTuple):
    layout: abi.DLTensor
    """All but the address."""
    address: int
    owner: Any
    """Keeps the memory valid."""
    stream: int | None = None


def spec_of(layout: abi.DLTensor) -> Spec:
    dtype = layout.dtype
    return _spec(dtype.code, dtype.bits, dtype.lanes, *layout.shape[: layout.ndim])


@lru_cache(maxsize=4096)
def _spec(code: int, bits: int, lanes: int, *shape: int) -> Spec:
    name = _DTYPE_NAMES.get((code, bits, lanes))
    if name is None:
        raise Unstorable(f"has a dtype of {bits} bits that safetensors lacks")
    return Spec(name, shape)


@lru_cache(maxsize=4096)
def layout_of(
    dtype: str, shape: Shape, strides: Shape | None = None, cuda_index: int | None = None
) -> abi.DLTensor:
    """A model has few distinct layouts, and ctypes is slow to build one."""
    if dtype not in DTYPES:
        raise Unstorable(f"has the dtype {dtype}, which safetensors lacks")
    numbers = c_int64 * len(shape)
    return abi.DLTensor(
        device=(abi.DL_CPU, 0) if cuda_index is None else (abi.DL_CUDA, cuda_index),
        ndim=len(shape),
        dtype=DTYPES[dtype],
        shape=numbers(*shape),
        strides=None if strides is None else numbers(*strides),
    )
