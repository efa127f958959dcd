"""What a program has chosen for its optimizer and schedulers, to compare with a saved run's."""

import math
from collections import Counter
from collections.abc import Collection
from typing import Any

import torch

from .._codec.tree import Json

RATES = ("lr", "initial_lr", "max_lr", "min_lr", "swa_lr")
"""What a group holds of its rate, once a scheduler has been made."""

LINKED_ID = "_stepkeep_optimizer_id"
"""An attribute by which a trainer gives several optimizers one `Item.optimizer_id`."""

_NO_ARGUMENTS = {"base_lrs", "last_epoch", "best", "num_bad_epochs", "cooldown_counter", "T_cur"}
_INNER = ("_schedulers", "_milestones", "_schedule_phases")


def optimizer_options(optimizer: Any) -> dict[str, Json]:
    """One value where the groups agree, else a list. None if training may have changed it."""
    groups = optimizer.param_groups
    options = {}
    for key in getattr(optimizer, "defaults", {}).keys() & groups[0].keys() if groups else ():
        source = "initial_lr" if key == "lr" and "initial_lr" in groups[0] else key
        values = [_comparable(group.get(source)) for group in groups]
        options[key] = values[0] if values.count(values[0]) == len(values) else values
    has_trained = _has_trained(optimizer)
    return {key: None if has_trained else options[key] for key in sorted(options)}


def _has_trained(optimizer: Any) -> bool:
    if any(each.grad is not None for group in optimizer.param_groups for each in group["params"]):
        return True
    entry = next(iter(getattr(optimizer, "state", {}).values()), None)
    return isinstance(entry, dict) and bool(_comparable(entry.get("step")))


def with_rates(kept: frozenset[str]) -> frozenset[str]:
    return kept.union(RATES) if "lr" in kept else kept


def neutral_options(group: dict[str, Any]) -> dict[str, Any]:
    """As LibTorch reads them: `betas` as a list, and a rate from NumPy as a number."""
    options = {key: option for key, option in group.items() if key != "param_names"}
    for key, option in options.items():
        if type(option) is tuple:
            options[key] = list(option)
        elif isinstance(option, float):
            options[key] = float(option)
    return options


def assign_options(
    group: dict[str, Any], saved: dict[str, Any], kept: Collection[str] = ()
) -> None:
    """Tensors and tuples stay tensors and tuples."""
    for key, option in saved.items():
        if key == "params" or key in kept:
            continue
        if isinstance(group.get(key), torch.Tensor) and isinstance(option, int | float):
            option = torch.full_like(group[key], option)
        elif type(option) is list and type(group.get(key)) is tuple:
            option = tuple(option)
        group[key] = option


def scheduler_options(state: dict[str, Any]) -> Json:
    """Of a state dict. None if the scheduler has stepped, which may have changed any of them."""
    return None if state.get("last_epoch", 0) > 0 else _comparable(state)


def _comparable(value: Any) -> Json:
    if isinstance(value, torch.Tensor) and value.numel() == 1 and not value.is_meta:
        value = value.item()
    if isinstance(value, Counter):  # Milestones.
        value = str(sorted(value.elements()))
    if isinstance(value, dict):
        return {
            str(key): _comparable(member)
            for key, member in value.items()
            if key in _INNER or not (key in _NO_ARGUMENTS or str(key).startswith("_"))
        }
    if isinstance(value, list | tuple):
        return [_comparable(each) for each in value]
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else None
    return value if type(value) in (bool, int, str) else None
