"""The settings of PEFT's adapters, which change what the same weights compute."""

import json
from collections.abc import Mapping
from dataclasses import MISSING, fields, is_dataclass
from pathlib import Path
from typing import Any

import torch

from .._binding.errors import MalformedError
from .._codec.plain import plain
from .._codec.tree import Json, encode_value

_ALWAYS_PINNED = {"peft_type", "r", "lora_alpha"}
# Where the adapter came from and how it is run, and what the tensors' names show.
_NEVER_PINNED = {
    *("auto_mapping", "base_model_name_or_path", "inference_mode", "peft_version", "revision"),
    *("task_type", "total_step", "exclude_modules", "modules_to_save", "target_modules"),
}


def adapter_contract(module: torch.nn.Module) -> Json:
    """None for a module without adapters."""
    configs = _configs_of(module)
    if configs is None:
        return None
    return _contract({name: _pinned(config, vars(config)) for name, config in configs.items()})


def contract_beside(weights: Path, module: torch.nn.Module) -> Json:
    """What `adapter_contract` gave for the adapter in a file of PEFT's, or None for other files."""
    file = (weights if weights.is_dir() else weights.parent) / "adapter_config.json"
    configs = _configs_of(module)
    if not configs or not file.is_file():
        return None
    try:
        saved = dict(json.loads(file.read_bytes()))
    except (ValueError, TypeError) as error:
        raise MalformedError(f"{file} is no JSON object: {error}") from None
    name = next(iter(configs)) if len(configs) == 1 else file.parent.name
    kinds = [each for each in configs.values() if each.peft_type == saved.get("peft_type")]
    return _contract({name: _pinned((kinds or [*configs.values()])[0], saved)})


def _configs_of(module: torch.nn.Module) -> dict[str, Any] | None:
    holders = (vars(each) for each in module.modules())
    found = (own.get("peft_config") or own.get("_peft_config") for own in holders)
    configs = next(filter(None, found), None)
    if not isinstance(configs, dict):
        return None
    return {name: config for name, config in configs.items() if is_dataclass(config)}


def _contract(adapters: dict[str, Any]) -> Json:
    return encode_value({"adapters": plain(adapters)}, "the adapters' settings")


def _pinned(config: Any, values: Mapping[str, Any]) -> dict[str, Any]:
    """Defaults are left out, so that a field which a later PEFT adds changes nothing."""
    settings = {}
    for field in fields(config):
        default = field.default if field.default_factory is MISSING else field.default_factory()
        value = values.get(field.name, default)
        is_pinned = (
            isinstance(value, str | int | float | dict)
            and value != default
            and field.name not in _NEVER_PINNED
            and not field.name.startswith("init_")
            and not field.name.endswith("_config")
        )
        if is_pinned or field.name in _ALWAYS_PINNED:
            settings[field.name] = value
    return settings
