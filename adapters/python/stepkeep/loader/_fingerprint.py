"""Tells whether a batch is the one that it was, at a cost that does not grow with its size."""

import math
import zlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from .._binding.bridge import catcher
from .._codec.exchange import exchange

_MOST_LEAVES, _DEEPEST, _PER_DIMENSION = 16, 4, 8
_EXCHANGE = exchange()


Samples = list[tuple[bytes, object]]
"""A few values from each part of a batch, with their type."""

Outline = Sequence[float]
"""What is left of a batch on another host, whose paths and roundings differ: a checksum of the
exact values, and the sum of the others."""


def fingerprint(batch: object) -> int:
    return checksum_of_samples(samples_of(batch))


def samples_of(batch: object) -> Samples:
    samples: Samples = []
    _add_samples((batch,), _DEEPEST, samples)
    return samples


def _add_samples(parts: Iterable[Any], depth: int, samples: Samples) -> None:
    for part in parts:
        if len(samples) == _MOST_LEAVES:
            return
        if type(part) is torch.Tensor:
            sample = catcher.sample(_EXCHANGE, part, _PER_DIMENSION)
            samples.append((_sample(part) if sample is None else sample, part.dtype))
        elif depth and isinstance(part, (list, tuple)):
            _add_samples(part, depth - 1, samples)
        elif depth and isinstance(part, (dict, Mapping)):
            _add_samples(part.values(), depth - 1, samples)
        else:
            kind = part.dtype if isinstance(part, np.ndarray) else type(part)
            samples.append((_sample(part), kind))


def checksum_of_samples(samples: Samples) -> int:
    checksum = 0
    for sample, _ in samples:
        checksum = zlib.crc32(sample, checksum)
    return checksum


def outline_of(samples: Samples) -> Outline:
    checksum, total = 0, 0.0
    for sample, kind in samples:
        values = _floats_in(sample, kind)
        if values is not None:
            # By position, so that the order of the examples counts.
            finite = np.nan_to_num(np.abs(values.astype(float)), nan=0, posinf=0)
            total += float(finite @ (1 + np.arange(len(finite)) % 7))
        elif kind is not str or b"/" not in sample:
            checksum = zlib.crc32(sample, checksum)
    return checksum, total


def is_alike(one: Outline | None, other: Outline) -> bool:
    return one is not None and one[0] == other[0] and math.isclose(one[1], other[1], rel_tol=1e-6)


def _floats_in(sample: bytes, kind: object) -> Any:
    if not sample:
        return None
    if isinstance(kind, torch.dtype) and kind.is_floating_point and kind.itemsize > 1:
        return torch.frombuffer(bytearray(sample), dtype=kind).double().numpy()
    if isinstance(kind, np.dtype) and kind.kind == "f":
        return np.frombuffer(sample, kind)
    return np.array([float(sample)]) if kind is float else None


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
