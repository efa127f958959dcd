"""How `FullyShardedDataParallel`, or FSDP1, cuts a module: each unit into one flat parameter."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.optim import Optimizer

from .._binding.errors import UnsupportedError
from .flat import Engine, Piece
from .module_index import ModuleIndex


class Fsdp(Engine):
    knows_all_state = False

    def __init__(self, module: torch.nn.Module) -> None:
        self.module = module

    def plain_name(self, name: str) -> str:
        return name.replace("_fsdp_wrapped_module.", "")

    def _units(self) -> Iterator[tuple[str, Any]]:
        for path, unit in self.module.named_modules():
            if isinstance(unit, FullyShardedDataParallel) and unit._handle is not None:
                yield f"{path}." if path else "", unit._handle

    def _pieces(self) -> Iterator[tuple[str, Piece, Any]]:
        """Each with what an optimizer holds of it: its own parameter, or the flat one."""
        index = ModuleIndex(self.module)
        for prefix, handle in self._units():
            flat = handle.flat_param
            shard = getattr(flat, "_local_shard", flat)  # From the first forward pass on.
            for number, info in enumerate(flat._shard_param_infos):
                held = flat if flat._params is None else flat._params[number]
                offset, count = info.intra_param_start_idx or 0, info.numel_in_shard or 0
                piece = Piece(
                    tuple(flat._shapes[number]),
                    offset,
                    count,
                    shard,
                    info.offset_in_shard or 0,
                    held.requires_grad,
                )
                yield self.plain_name(index.plain_name(prefix + flat._fqns[number])), piece, held

    def weights(self) -> dict[str, Piece]:
        index, pieces = ModuleIndex(self.module), {name: each for name, each, _ in self._pieces()}
        for prefix, handle in self._units():
            for tie in handle.flat_param._shared_param_infos:
                second, first = (
                    self.plain_name(index.plain_name(prefix + ".".join(filter(None, parts))))
                    for parts in (
                        (tie.module_name, tie.param_name),
                        (tie.prim_module_name, tie.prim_param_name),
                    )
                )
                pieces[second] = pieces[first]
        return pieces

    def groups(self, optimizer: Optimizer) -> list[dict[str, Piece]]:
        by_holder: dict[int, dict[str, Piece]] = {}
        for name, piece, held in self._pieces():
            start = piece.start if hasattr(held, "_is_flat_param") else 0
            by_holder.setdefault(id(held), {})[name] = replace(piece, holder=held, start=start)
        held = [group["params"] for group in optimizer.param_groups]
        if any(id(each) not in by_holder for group in held for each in group):
            raise UnsupportedError(
                "the optimizer has both parameters that FSDP shards and others; give the others "
                "an optimizer of their own"
            )
        return [
            {name: piece for each in group for name, piece in by_holder[id(each)].items()}
            for group in held
        ]

    def holds(self, optimizer: Optimizer) -> bool:
        own = {id(held) for _, _, held in self._pieces()}
        return any(id(each) in own for group in optimizer.param_groups for each in group["params"])

    def release(self) -> None:
        for _, handle in self._units():
            # After an evaluation, a root would compute with what it had gathered for that.
            has_run = hasattr(handle.flat_param, "_local_shard")
            if has_run and handle.uses_sharded_strategy and not handle.needs_unshard():
                handle.reshard(True)
                handle.post_reshard()

    def refresh(self) -> None:
        """The next forward pass gathers them."""
