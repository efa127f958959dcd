"""A DTensor as the block that this rank holds of it. Nothing here talks to another rank."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise
from typing import Any

import torch
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.placement_types import _StridedShard

from .._binding.views import Shape, Slice, Unstorable

Runs = list[range]
"""Indices along one dimension."""


def block_of(tensor: DTensor) -> tuple[torch.Tensor, Slice | None]:
    """The local tensor, and where that lies in the whole, unless every rank has all of it."""
    local, placements = tensor._local_tensor, tuple(tensor.placements)
    mesh = tensor.device_mesh
    coordinate = mesh.get_coordinate()
    if coordinate is None:
        raise Unstorable("lies on a mesh without this rank; track it only on that mesh's ranks")
    if all(isinstance(each, Replicate) for each in placements):
        return local, None
    shape, place = _locate(tuple(tensor.shape), placements, tuple(mesh.shape), tuple(coordinate))
    if local.shape == shape:
        return local, place
    if local.numel() == 0 and 0 in shape:  # torch gives an empty shard any shape.
        return local.new_empty(shape), place
    raise Unstorable(
        f"has a local shape of {list(local.shape)}, where its placements give {list(shape)}"
    )


@lru_cache(maxsize=4096)
def _locate(
    whole: Shape, placements: tuple[Any, ...], mesh: Shape, coordinate: Shape
) -> tuple[Shape, Slice]:
    """torch's own function gives the first index alone, whether or not the others follow it."""
    held = [[range(length)] for length in whole]
    for placement, count, index in zip(placements, mesh, coordinate, strict=True):
        if isinstance(placement, _StridedShard):
            runs, factor = held[placement.dim], int(placement.split_factor)
            pieces = (_chunk(runs, factor, number) for number in range(factor))
            held[placement.dim] = [run for each in pieces for run in _chunk(each, count, index)]
        elif isinstance(placement, Shard):
            held[placement.dim] = _chunk(held[placement.dim], count, index)
        elif not isinstance(placement, Replicate):
            raise Unstorable(f"has the placement {placement!r}; redistribute it first")
    if any(one.stop != other.start for runs in held for one, other in pairwise(runs)):
        raise Unstorable(
            f"has the placements {placements}, which leave this rank no single block of it; "
            "redistribute it first"
        )
    offset = tuple(runs[0].start if runs else 0 for runs in held)
    return tuple(sum(map(len, runs)) for runs in held), Slice(whole, offset)


def _chunk(runs: Runs, count: int, index: int) -> Runs:
    """Piece `index` of `count`, as `torch.chunk` divides: equal ones, a short one, empty ones."""
    size = -(-sum(map(len, runs)) // count)
    start, chunk = index * size, []
    for run in runs:
        if part := run[max(start, 0) : max(start + size, 0)]:
            chunk.append(part)
        start -= len(run)
    return chunk


def allocate(
    shape: Shape, dtype: torch.dtype, like: DTensor, dimensions: Sequence[int | None]
) -> DTensor:
    """A new tensor on the mesh of `like`, with another shape. It is sharded along `dimensions` if
    they were recorded on a mesh like this one, and else replicated."""
    mesh = like.device_mesh
    if len(dimensions) != mesh.ndim:
        dimensions = [None] * mesh.ndim
    placements = tuple(Replicate() if each is None else Shard(each) for each in dimensions)
    local_shape, _ = _locate(
        shape, placements, tuple(mesh.shape), tuple(mesh.get_coordinate() or ())
    )
    local = like._local_tensor.new_empty(local_shape, dtype=dtype)
    whole = torch.empty(shape, device="meta")
    return DTensor.from_local(local, mesh, placements, shape=whole.shape, stride=whole.stride())
