"""A model's tensors as a checkpoint has them, without their values and without a collective call."""

from typing import Any, NamedTuple

import torch

from .._binding.abi import Role
from .._codec.arrays import is_instance
from .._codec.structures import is_composite
from .module_index import ModuleIndex


class SavedTensor(NamedTuple):
    shape: tuple[int, ...]
    """Of the whole tensor, if it is sharded."""
    dtype: torch.dtype
    role: Role
    first_name: str
    """The name of the first tensor that this one is tied to, or else its own."""


def saved_tensors(model: Any, wrapper: Any) -> dict[str, SavedTensor]:
    """`wrapper` is the model, or the outermost module that a framework has put around it."""
    found: list[tuple[str, Any, torch.dtype, Role, object]] = []
    if any(
        is_instance(each, "torch.distributed.fsdp", "FullyShardedDataParallel")
        for each in wrapper.modules()
    ):
        from .flat import FlatModuleItem
        from .fsdp import Fsdp

        for name, tensor, role, piece in FlatModuleItem(Fsdp(wrapper))._tensors():
            shape, identity = (piece.whole, piece) if piece else (tensor.shape, tensor)
            found.append((name, shape, tensor.dtype, role, identity))
    else:
        index = ModuleIndex(model)
        members = {**index.buffers(), **index.parameters}
        for key, tensor in model.state_dict().items():
            if isinstance(tensor, torch.Tensor) and not is_composite(tensor):
                name = index.plain_name(key)
                member = members.get(name, tensor)
                shape = getattr(member, "ds_shape", tensor.shape)
                found.append((name, shape, tensor.dtype, index.role(name, tensor), member))
    first: dict[int, str] = {}
    return {
        name: SavedTensor(tuple(shape), dtype, role, first.setdefault(id(identity), name))
        for name, shape, dtype, role, identity in found
    }
