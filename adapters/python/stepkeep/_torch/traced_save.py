"""Learns what `save_pretrained` makes of a model's tensors, by running it on tensors without data.

The result is the part of an export's plan that docs/reference/format.md describes under `renamed`,
`made` and `left_out`.
"""

import copy
import math
import re
import warnings
from collections.abc import Iterable
from importlib import import_module
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from .saved_tensors import SavedTensor

Entry = dict[str, Any]
_LAST_NUMBER = re.compile(r"\d+(?=\D*$)")


def plain_class(model: Any) -> Any:
    """FSDP2 gives a model a subclass of its own."""
    return next(each for each in type(model).__mro__ if not hasattr(each, "unshard"))


def trace_save(model: Any, tensors: dict[str, SavedTensor]) -> Entry:
    """Raises if the library fails, or does more to a tensor than to move its elements."""
    with torch.inference_mode(False):
        firsts = {
            name: torch.empty(each.shape, dtype=each.dtype, device="meta")
            for name, each in tensors.items()
            if each.first_name == name
        }
        # A tied name gets a view, by which it is told from the first name.
        marks = {name: firsts[each.first_name].detach() for name, each in tensors.items()}
        copies = _Copies(firsts)
        written = _save(model, marks, {n: firsts[e.first_name] for n, e in tensors.items()}, copies)
    plan = _Plan(copies, marks)
    for name, tensor in written.items():
        plan.publish(name, tensor)
    return plan.finish()


def _save(
    model: Any, marks: dict[str, torch.Tensor], members: dict[str, torch.Tensor], copies: "_Copies"
) -> dict[str, torch.Tensor]:
    """On a stand-in for the model, which is on one device, and neither checks nor writes a config."""

    def nothing(*_: object, **__: object) -> None:
        pass

    def member(name: str) -> torch.Tensor:
        if name not in members:  # transformers 4 asks for a tensor under its new name.
            members[name] = torch.empty(0, device="meta")
        return members[name]

    stand_in = object.__new__(plain_class(model))
    own = vars(stand_in)
    own.update(vars(model))
    own.pop("hf_device_map", None)
    for name in {"config", "generation_config"} & {name for name in own if own[name] is not None}:
        own[name] = copy.deepcopy(own[name])
        vars(own[name]).update(save_pretrained=nothing, distributed_config=None)
    own.update(
        _tp_size=None,
        should_save_on_this_rank=lambda *_: True,
        state_dict=lambda *_, **__: dict(marks),
        get_parameter=member,
        get_parameter_or_buffer=member,
    )
    written: dict[str, torch.Tensor] = {}
    library = import_module("transformers.modeling_utils")
    with (
        TemporaryDirectory() as folder,
        warnings.catch_warnings(action="ignore"),
        patch.object(library, "safe_save_file", lambda tensors, *_, **__: written.update(tensors)),
        patch.object(library.logging, "tqdm", lambda shards, **_: shards),
        copies,
    ):
        stand_in.save_pretrained(folder, max_shard_size=2**62)
    if not written:
        raise ValueError("it writes no safetensors file")
    return written


class _Storage(NamedTuple):
    whole: torch.Tensor
    name: str | None
    """Of the model's tensor, if it is one."""
    blocks: list[tuple[torch.Tensor, torch.Tensor]]
    """Otherwise each view that was copied, and the view of `whole` that it went to."""


class _Copies(TorchDispatchMode):  # type: ignore[no-untyped-call]
    """Notes where each storage's elements come from. A view tells that of itself, by its strides."""

    def __init__(self, tensors: dict[str, torch.Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._storages = {_key(each): _Storage(each, name, []) for name, each in tensors.items()}

    def storage_of(self, view: torch.Tensor) -> _Storage | None:
        found = self._storages.get(_key(view))
        return found if found and found.whole.dtype == view.dtype else None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, aten = func(*args, **kwargs or {}), torch.ops.aten
        targets: Iterable[torch.Tensor]
        if func in (aten.clone.default, aten._to_copy.default):
            sources, targets = [args[0]], [result]
        elif func in (aten.cat.default, aten.stack.default):
            sources, dim = args[0], args[1] if args[1:] else (kwargs or {}).get("dim", 0)
            is_stack = func is aten.stack.default
            sizes = [1 if is_stack else each.shape[dim] for each in sources]
            targets = result.unbind(dim) if is_stack else result.split(sizes, dim)
        else:
            if func._schema.is_mutable and isinstance(result, torch.Tensor):
                self._storages.pop(_key(result), None)
            return result
        if all(each.dtype == result.dtype for each in sources):
            blocks = list(zip(sources, targets, strict=True))
            self._storages[_key(result)] = _Storage(result, None, blocks)
        return result


def _key(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def _is_all_of(view: torch.Tensor, storage: _Storage) -> bool:
    whole = storage.whole
    return view.shape == whole.shape and view.is_contiguous() and whole.is_contiguous()


class _Plan:
    def __init__(self, copies: _Copies, marks: dict[str, torch.Tensor]) -> None:
        self._copies, self._marks = copies, marks
        self._names = {id(mark): name for name, mark in marks.items()}
        self._whole: dict[str, str] = {}  # From a published name to the model's.
        self._shapes: dict[str, list[int]] = {}
        self._steps: list[Entry] = []
        self._places: dict[int, int] = {}  # Of each storage among the steps.
        self._made: list[Entry] = []
        self._series: dict[str, tuple[Entry, int]] = {}  # Each with its first number.
        self._current = ""

    def publish(self, name: str, tensor: torch.Tensor) -> None:
        self._current = name
        storage = self._storage_of(tensor)
        if storage.name is not None and _is_all_of(tensor, storage):
            self._whole[name] = self._names.get(id(tensor), storage.name)
            return
        packed = torch.empty(tensor.shape, device="meta")
        copied = storage.blocks if _is_all_of(tensor, storage) else [(tensor, packed)]
        entry = {"name": name, "shape": list(tensor.shape), "blocks": self._blocks(copied)}
        if not self._continues_a_series(entry):
            self._made.append(entry)

    def finish(self) -> Entry:
        sources = [*self._whole.values(), *self._shapes]
        moved = {own for name, own in self._whole.items() if name != own} | self._shapes.keys()
        plan = {
            "renamed": {name: own for name, own in self._whole.items() if own in moved},
            "shapes": self._shapes,
            "made": self._steps + self._made,
            "left_out": sorted(self._marks.keys() - set(sources)),
        }
        return {key: value for key, value in plan.items() if value}

    def _storage_of(self, view: torch.Tensor) -> _Storage:
        storage = self._copies.storage_of(view)
        if storage is None:
            raise ValueError(f"it computes new values for {self._current}")
        return storage

    def _blocks(self, copied: list[tuple[torch.Tensor, torch.Tensor]]) -> list[Entry]:
        blocks = []
        for source, target in copied:
            axes = [axis for axis, size in enumerate(source.shape) if size != 1]
            if not all(source.shape[axis] and source.stride(axis) for axis in axes):
                raise ValueError(f"it makes {self._current} of empty or repeated elements")
            blocks.append(
                {
                    "from": self._source(source),
                    "sizes": [source.shape[axis] for axis in axes],
                    "from_offset": source.storage_offset(),
                    "from_strides": [source.stride(axis) for axis in axes],
                    "offset": target.storage_offset(),
                    "strides": [target.stride(axis) for axis in axes],
                }
            )
        return blocks

    def _source(self, view: torch.Tensor) -> str | int:
        storage = self._storage_of(view)
        shape = list(storage.whole.shape)
        if storage.name is not None:
            self._shapes[storage.name] = shape
            return storage.name
        if _key(view) not in self._places:
            self._steps.append(
                {"shape": [math.prod(shape)], "blocks": self._blocks(storage.blocks)}
            )
            self._places[_key(view)] = len(self._steps) - 1
        return self._places[_key(view)]

    def _continues_a_series(self, entry: Entry) -> bool:
        """Tensors that differ only in a number and an offset, as experts do, share one entry."""
        number = _LAST_NUMBER.search(entry["name"].rpartition(".")[0].rpartition(".")[0] + ".")
        if number is None or len(entry["blocks"]) > 1 or "{}" in entry["name"]:
            return False
        pattern = entry["name"][: number.start()] + "{}" + entry["name"][number.end() :]
        head, first = self._series.get(pattern, (entry, 0))
        [block], [start], count = entry["blocks"], head["blocks"], head.get("count", 1)
        step = head.get("step", block["from_offset"] - start["from_offset"])
        expected = start | {"from_offset": start["from_offset"] + count * step}
        is_next = (number[0], entry["shape"], block) == (
            str(first + count),
            head["shape"],
            expected,
        )
        if is_next and step > 0:
            head.update(name=pattern, first=first, count=count + 1, step=step)
            return True
        if number[0] == str(int(number[0])):
            self._series[pattern] = entry, int(number[0])
        return False
