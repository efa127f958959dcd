"""Tells whether a batch is the one that it was, at a cost that does not grow with its size."""

import zlib
from collections.abc import Iterator, Mapping
from itertools import islice

import numpy as np
import torch

_MOST_LEAVES, _DEEPEST, _PER_DIMENSION = 16, 4, 8


def fingerprint(batch: object) -> int:
    checksum = 0
    for leaf in islice(_leaves(batch, _DEEPEST), _MOST_LEAVES):
        checksum = zlib.crc32(_sample(leaf), checksum)
    return checksum


def _leaves(value: object, depth: int) -> Iterator[object]:
    if depth and isinstance(value, Mapping | list | tuple):
        for part in value.values() if isinstance(value, Mapping) else value:
            yield from _leaves(part, depth - 1)
    else:
        yield value


def _sample(leaf: object) -> bytes:
    if isinstance(leaf, str | bytes):
        return repr(leaf[:256]).encode()
    if isinstance(leaf, int | float):
        return repr(leaf).encode()
    if isinstance(leaf, np.ndarray) and not leaf.dtype.hasobject:
        return leaf[_spread(leaf.shape)].tobytes()
    if type(leaf) is torch.Tensor and _is_plain(leaf):
        values = leaf.detach()[_spread(leaf.shape)].flatten()
        return (
            values.clone(memory_format=torch.contiguous_format).view(torch.uint8).numpy().tobytes()
        )
    return b""


def _is_plain(tensor: torch.Tensor) -> bool:
    """Reading a device's tensor would make training wait for it."""
    is_special = tensor.is_nested or tensor.is_quantized
    return tensor.is_cpu and tensor.layout == torch.strided and not is_special


def _spread(shape: tuple[int, ...]) -> tuple[slice, ...]:
    return tuple(slice(None, None, max(1, length // _PER_DIMENSION)) for length in shape)
