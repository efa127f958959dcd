"""How DeepSpeed's ZeRO cuts a module: stages 1 and 2 by group, and stage 3 by parameter."""

from dataclasses import replace
from typing import Any

import torch
from torch.optim import Optimizer

from .._binding.errors import UnsupportedError
from .._codec.tree import Json
from .flat import Engine, Piece
from .module_index import ModuleIndex

COUNTERS = ("global_steps", "global_samples", "skipped_steps")
OF_THE_SCALER = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")


def require_supported(engine: Any) -> None:
    config = engine._config.zero_config
    offloads = (config.offload_param, config.offload_optimizer)
    refused = {
        "pipeline parallelism": engine.pipeline_parallelism,
        "tensor parallelism": engine.mp_world_size > 1,
        "mixture-of-experts layers": engine.has_moe_layers,
        "offload to NVMe": any(each and each.device == "nvme" for each in offloads),
        "MiCS": getattr(config, "mics_shard_size", 0) > 0,
        "quantized weights": config.zero_quantized_nontrainable_weights,
        "Muon": getattr(engine.optimizer, "use_muon", False),
        "fp16 or bf16 without ZeRO": not engine.zero_optimization()
        and hasattr(engine.optimizer, "optimizer"),
    }
    for name in filter(refused.get, refused):
        raise UnsupportedError(f"stepkeep cannot save a DeepSpeed engine with {name}")


class Zero(Engine):
    knows_all_state = True

    def __init__(self, engine: Any) -> None:
        self.module = engine.module
        self._engine, self._zero = engine, engine.optimizer
        self._cuts_weights = engine.zero_optimization_partition_weights()
        self.optimizer: Optimizer | None = getattr(self._zero, "optimizer", None)
        """The one that ZeRO wraps. None in an engine for evaluation."""
        if not isinstance(self.optimizer, Optimizer):
            self.optimizer = None

    def _masters(self) -> list[tuple[int, Any, Piece]]:
        """Each trained parameter, after the number of its group."""
        zero, found = self._zero, list[tuple[int, Any, Piece]]()
        if self.optimizer is None:
            return found
        if self._cuts_weights:
            for number, flat in enumerate(zero.fp32_partitioned_groups_flat):
                start = 0
                for parameter in zero.fp16_groups[number]:
                    group = zero.sub_group_to_group_id[number]
                    found.append((group, parameter, _partition(parameter, flat, start)))
                    start += parameter.partition_numel()
            return found
        groups = zero.bit16_groups if hasattr(zero, "bit16_groups") else zero.bf16_groups
        for number, parameters in enumerate(groups):
            [flat] = self.optimizer.param_groups[number]["params"]
            found += [(number, each, _fragment(each, flat)) for each in parameters]
        return found

    def weights(self) -> dict[str, Piece]:
        masters = {id(parameter): piece for _, parameter, piece in self._masters()}
        return {
            name: masters.get(id(each)) or _partition(each, vars(each)["ds_tensor"], 0)
            for name, each in ModuleIndex(self.module).parameters.items()
            if id(each) in masters or hasattr(each, "ds_tensor")
        }

    def holds(self, optimizer: Optimizer) -> bool:
        return optimizer is self.optimizer

    def groups(self, optimizer: Optimizer) -> list[dict[str, Piece]]:
        names = {
            id(each): name for name, each in reversed(ModuleIndex(self.module).parameters.items())
        }
        groups: list[dict[str, Piece]] = [{} for _ in optimizer.param_groups]
        for number, parameter, piece in self._masters():
            groups[number][names[id(parameter)]] = piece
        return groups

    def release(self) -> None:
        if self._cuts_weights:
            getattr(self._zero, "parameter_offload", self._zero).partition_all_parameters()

    def refresh(self) -> None:
        zero = self._zero
        if self.optimizer is None:
            return
        if not self._cuts_weights:
            zero.update_lp_params()
            return
        for low, master in zip(
            zero.fp16_partitioned_groups_flat, zero.fp32_partitioned_groups_flat, strict=True
        ):
            low.detach().copy_(master.detach())
        zero.checkpoint_event_epilogue()

    def counters(self) -> Json:
        scaler = getattr(self._zero, "loss_scaler", None)
        own = {name: getattr(self._engine, name) for name in COUNTERS}
        if getattr(scaler, "dynamic", False):
            own["loss_scaler"] = {name: getattr(scaler, name) for name in OF_THE_SCALER}
        if autocast := getattr(self._zero, "torch_autocast_gradscaler", None):
            own["autocast_scaler"] = autocast.state_dict()
        return own

    def restore_counters(self, saved: Json) -> None:
        for name in COUNTERS:
            setattr(self._engine, name, saved[name])
        live = self.counters()
        if "loss_scaler" in saved and "loss_scaler" in live:
            for name in OF_THE_SCALER:
                setattr(self._zero.loss_scaler, name, saved["loss_scaler"][name])
        if "autocast_scaler" in saved and "autocast_scaler" in live:
            self._zero.torch_autocast_gradscaler.load_state_dict(saved["autocast_scaler"])


def equal_share(shape: torch.Size, holder: torch.Tensor, start: int, rank: int, size: int) -> Piece:
    """Of stage 3, which gives each rank `size` elements, and pads the last ones."""
    offset = size * rank
    return Piece(tuple(shape), offset, max(min(size, shape.numel() - offset), 0), holder, start)


def _partition(parameter: Any, holder: torch.Tensor, start: int) -> Piece:
    rank = torch.distributed.get_rank(parameter.ds_process_group)
    shape = torch.Size(parameter.ds_shape)
    piece = equal_share(shape, holder, start, rank, parameter.partition_numel())
    return replace(piece, is_trainable=parameter.requires_grad)


def _fragment(parameter: Any, holder: torch.Tensor) -> Piece:
    mapping, whole = parameter._hp_mapping, tuple(parameter.shape)
    if mapping is None:
        return Piece(whole, 0, 0, holder, 0)
    own = mapping.lp_fragment_address
    return Piece(whole, own.start, own.numel, holder, mapping.hp_fragment_address.start)
