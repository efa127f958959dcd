"""The settings of PEFT's adapters, which change what the same weights compute."""

from dataclasses import MISSING, fields, is_dataclass
from typing import Any

import torch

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
    holders = (vars(each) for each in module.modules())
    found = (own.get("peft_config") or own.get("_peft_config") for own in holders)
    configs = next(filter(None, found), None)
    if not isinstance(configs, dict):
        return None
    pinned = {name: _pinned(config) for name, config in configs.items() if is_dataclass(config)}
    return encode_value({"adapters": plain(pinned)}, "the adapters' settings")


def _pinned(config: Any) -> dict[str, Any]:
    """Defaults are left out, so that a field which a later PEFT adds changes nothing."""
    settings = {}
    for field in fields(config):
        value = getattr(config, field.name)
        default = field.default if field.default_factory is MISSING else field.default_factory()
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
