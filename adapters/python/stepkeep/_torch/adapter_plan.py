"""Asks PEFT which of a model's tensors make up its adapters, and finds what is trained beside them."""

import copy
import warnings
from collections.abc import Iterable
from importlib import import_module
from typing import Any
from unittest.mock import patch

import torch

from .._binding.abi import Role
from .._codec.arrays import is_instance
from .module_index import ModuleIndex
from .saved_tensors import SavedTensor


def adapter_folders(model: Any) -> dict[str, str]:
    """Where `save_pretrained` puts each adapter: at the top, or in a folder with its name."""
    is_built_in = getattr(model, "_hf_peft_config_loaded", False) and not _is_wrapper(model)
    top = model.active_adapters()[0] if is_built_in else "default"
    return {name: "" if name == top else f"{name}/" for name in model.peft_config}


def _is_wrapper(model: Any) -> bool:
    return is_instance(model, "peft", "PeftModel")


def _prefix(model: Any) -> str:
    """What a PeftModel, which loads the file, has before the names of this model."""
    return "" if _is_wrapper(model) else "base_model.model."


def adapter_names(model: Any, adapter: str, tensors: dict[str, SavedTensor]) -> dict[str, str]:
    """From each name in PEFT's file to that of its tensor in the model, or to an empty string if
    PEFT computes that tensor. It reads no weights."""
    marks = {name: torch.empty(each.shape, device="meta") for name, each in tensors.items()}
    names = {id(each): name for name, each in ModuleIndex(model).parameters.items()}
    names |= {id(mark): name for name, mark in marks.items()}
    # So PEFT neither runs a prompt's encoder nor cuts AdaLoRA's ranks.
    config = copy.copy(model.peft_config[adapter])
    vars(config).update(inference_mode=True, rank_pattern=None)
    with warnings.catch_warnings(action="ignore"), patch.dict(model.peft_config, {adapter: config}):
        state = import_module("peft").get_peft_model_state_dict(model, marks, adapter)
    return {_prefix(model) + key: names.get(id(mark), "") for key, mark in state.items()}


class AdapterPlanner:
    """Keeps PEFT's answers, for which it may ask the Hub, and what has ever been trainable."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._names: dict[str, dict[str, str]] = {}
        self._trained: set[str] = set()

    def names(self, tensors: dict[str, SavedTensor]) -> dict[str, dict[str, str]]:
        """Of each adapter."""
        for adapter in self._model.peft_config.keys() - self._names.keys():
            self._names[adapter] = adapter_names(self._model, adapter, tensors)
        return {adapter: self._names[adapter] for adapter in self._model.peft_config}

    def note_trainable(self, tensors: dict[str, SavedTensor]) -> None:
        self._trained |= {name for name, each in tensors.items() if each.role == Role.PARAMETER}

    def note_trained(self, names: Iterable[str]) -> None:
        """`names` are the model's, or those of an adapter's file."""
        self._trained |= {name.removeprefix(_prefix(self._model)) for name in names}

    def plan(self, tensors: dict[str, SavedTensor], is_sharded: bool) -> dict[str, Any]:
        model, names = self._model, self.names(tensors)
        self.note_trainable(tensors)
        held = {own for each in names.values() for own in each.values()} & tensors.keys()
        firsts = {tensors[name].first_name for name in held}
        aliases = {name for name, each in tensors.items() if each.first_name in firsts} - held
        # The tensors of PEFT's own that it stores in another form, such as a prompt's encoder.
        prefixes = import_module("peft.mapping").PEFT_TYPE_TO_PREFIX_MAPPING
        words = [prefixes.get(each.peft_type) for each in model.peft_config.values()]
        folded = {
            name
            for name in tensors.keys() - held - aliases
            if any(f".{word}" in f".{name}" for word in ("prompt_encoder.", *words) if word)
        }
        computes = folded & self._trained or any("" in each.values() for each in names.values())
        if is_sharded and (computes or any(map(_has_cut_ranks, model.peft_config.values()))):
            raise ValueError("PEFT computes the adapter's file from weights that no rank has whole")

        trained = (self._trained | self._running_statistics()) & tensors.keys()
        trained -= held | aliases | folded
        buffers = {name for name, each in tensors.items() if each.role == Role.BUFFER}
        folders = adapter_folders(model)
        files = ("adapter_config.json", "adapter_model.safetensors")
        return {
            "files": [folder + file for folder in folders.values() for file in files],
            "adapters": {
                folders[adapter]: {name: own for name, own in each.items() if own}
                for adapter, each in names.items()
            },
            "trained": sorted(trained),
            "prefix": _prefix(model),
            "left_out": sorted((buffers | aliases | folded) - trained - held),
        }

    def _running_statistics(self) -> set[str]:
        """Training changes them also where the layer is frozen."""
        return {
            name
            for name, (owner, _) in ModuleIndex(self._model)._buffers.items()
            if getattr(owner, "track_running_stats", False)
        }


def _has_cut_ranks(config: Any) -> bool:
    return config.peft_type == "ADALORA" and config.rank_pattern is not None
