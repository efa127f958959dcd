"""A folder of DeepSpeed's ZeRO. Each rank's flat state is saved as it lies, as runs of elements."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

import torch

from .. import MalformedError, UnsupportedError
from .._binding.abi import Role
from .._codec.tree import Json, encode_value
from .._items.state import Item, Saved, State
from .._old_files.files import Record
from .._old_files.pickles import read_pickle
from .._torch.flat import Piece
from .._torch.optimizer_checks import ENGINE, PARTITIONED
from .._torch.options import neutral_options
from .._torch.zero import COUNTERS, OF_THE_SCALER, equal_share
from ._old import OldCheckpoint, others_in

_OWN_FIELDS = (
    *("optimizer", "sparse_tensor_module_names", "dp_world_size", "ds_config", "ds_version"),
    *("frozen_param_shapes", "frozen_param_fragments", "checkpoint_parallel_dimensions"),
)


class _Tensors(Item):
    def __init__(self, role: Role, value: Json = None) -> None:
        self.pieces: dict[str, tuple[Piece, torch.Tensor]] = {}
        self.whole: dict[str, tuple[torch.Tensor, Role]] = {}
        self._role, self._value = role, value

    def capture(self, state: State) -> None:
        for name, (piece, flat) in self.pieces.items():
            piece.add(state, name, piece.within(flat), self._role)
        for name, (tensor, role) in self.whole.items():
            state.add(name, tensor, role)
        if self._value is not None:
            state.set_value(self._value)

    def check(self, saved: Saved, targets: State) -> Callable[[], object]:
        raise UnsupportedError("an old checkpoint is only read")


def read_deepspeed(folder: Path) -> OldCheckpoint:
    [prefix, *_] = sorted(
        path.name.partition("zero_pp")[0] for path in folder.glob("*zero_pp_rank_*_optim_states.pt")
    )
    is_stage_3 = not (folder / "mp_rank_00_model_states.pt").exists()
    models = [read_pickle(folder / f"{'zero_pp_rank_0_' * is_stage_3}mp_rank_00_model_states.pt")]
    first, ranks = models[0], models[0].need("dp_world_size", int)
    if first.need("mp_world_size", int) > 1 or first.get("num_experts"):
        raise UnsupportedError(
            f"{folder} has model-parallel parts or experts, and only a plain ZeRO checkpoint "
            "can be converted"
        )
    stems = [f"zero_pp_rank_{rank}_mp_rank_00" for rank in range(ranks)]
    models += [
        read_pickle(folder / f"{stem}_model_states.pt") if is_stage_3 else first
        for stem in stems[1:]
    ]
    files = [folder / f"{prefix}{stem}_optim_states.pt" for stem in stems]
    offsets: Counter[str] = Counter()
    parts = []
    for rank, (model, file) in enumerate(zip(models, files, strict=True)):
        zero = Record(file, read_pickle(file).need("optimizer_state_dict"))
        located = (
            _by_parameter(model, zero, rank, ranks)
            if is_stage_3
            else _by_group(model, zero, offsets)
        )
        groups = list(located)
        weights = _weights(model, groups, (rank, ranks) if is_stage_3 else None)
        parts.append({"model": weights, "optimizer": _optimizer(model, zero, groups)})
    for key in _OWN_FIELDS:
        first.get(key)
    read = [*(each.path.name for each in models), *(each.name for each in files)]
    old = OldCheckpoint(
        folder,
        steps=(first.need("global_steps", int),),
        weights=dict,
        optimizer=None,
        scheduler=first.get("lr_scheduler", dict),
        items=parts[0],
        records=[first],
        other_files=others_in(folder, *read),
        named_by_caller=True,
    )
    return replace(old, other_ranks=[replace(old, items=each) for each in parts[1:]])


def _by_group(model: Record, zero: Record, offsets: Counter[str]) -> Iterator[dict[str, Piece]]:
    """The pieces under stages 1 and 2. `offsets` counts the elements that earlier ranks have."""
    flats, mappings = (
        zero.need("single_partition_of_fp32_groups"),
        zero.need("param_slice_mappings"),
    )
    for shapes, flat, mapping in zip(model.need("param_shapes"), flats, mappings, strict=True):
        pieces = {}
        for name, shape in shapes.items():
            place = mapping[name].state if name in mapping else {"numel": 0, "start": 0}
            pieces[name] = Piece(tuple(shape), offsets[name], place["numel"], flat, place["start"])
            offsets[name] += place["numel"]
        yield pieces


def _by_parameter(model: Record, zero: Record, rank: int, ranks: int) -> Iterator[dict[str, Piece]]:
    for shapes, flat in zip(model.need("param_shapes"), zero.need("fp32_flat_groups"), strict=True):
        pieces, start = {}, 0
        for name, shape in shapes.items():
            size = _share_size(shape, ranks)
            pieces[name] = equal_share(shape, flat, start, rank, size)
            start += size
        if start != flat.numel():
            raise MalformedError(
                f"{zero.path} does not have the parameters that {model.path} lists"
            )
        yield pieces


def _share_size(shape: torch.Size, ranks: int) -> int:
    return -(-shape.numel() // ranks)


def _weights(
    model: Record, groups: list[dict[str, Piece]], stage_3: tuple[int, int] | None
) -> _Tensors:
    item, buffers = _Tensors(Role.PARAMETER), model.need("buffer_names")
    pieces = {name: piece for group in groups for name, piece in group.items()}
    if stage_3:
        rank, ranks = stage_3
        for name, shape in (model.get("frozen_param_shapes") or {}).items():
            fragment = model.need("frozen_param_fragments")[name]
            pieces[name] = equal_share(shape, fragment, 0, rank, _share_size(shape, ranks))
    pieces |= {
        name: pieces[first]
        for name, first in (model.get("shared_params") or {}).items()
        if first in pieces
    }
    item.pieces = {name: (piece, piece.holder) for name, piece in pieces.items()}
    for name, tensor in model.need("module", dict).items():
        if name not in pieces:
            item.whole[name] = tensor, Role.BUFFER if name in buffers else Role.PARAMETER
    return item


def _optimizer(model: Record, zero: Record, groups: list[dict[str, Piece]]) -> _Tensors:
    base = zero.get("base_optimizer_state", dict) or zero.need("optimizer_state_dict", dict)
    counters = {name: model.need(name) for name in COUNTERS}
    if (scaler := getattr(zero.get("loss_scaler"), "state", {})).get("dynamic"):
        counters["loss_scaler"] = {name: scaler[name] for name in OF_THE_SCALER}
    options = [
        neutral_options(group)
        | {"params": [name for each in group["params"] for name in groups[each]]}
        for group in base["param_groups"]
    ]
    entries: dict[str, Json] = {}
    value = encode_value(
        {"param_groups": options, ENGINE: counters, PARTITIONED: True}, str(zero.path)
    )
    item = _Tensors(Role.OPTIMIZER_STATE, value | {"state": entries})
    for number, fields in base["state"].items():
        for name, piece in groups[number].items():
            entries[name] = dict(fields)
            for field, tensor in fields.items():
                if not isinstance(tensor, torch.Tensor):
                    continue
                entries[name][field] = {"$tensor": f"{name}.{field}"}
                if tensor.dim():
                    item.pieces[f"{name}.{field}"] = piece, tensor
                else:
                    item.whole[f"{name}.{field}"] = tensor, Role.OTHER
    return item
