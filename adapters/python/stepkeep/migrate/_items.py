"""Old state in the forms that a Checkpointer tracks."""

import re
from pathlib import Path
from typing import Any

import torch

from .. import MalformedError, UnsupportedError
from .._items.generators import DefaultGenerators, GeneratorStates
from .._old_files.objects import without_code
from .._old_files.stand_ins import classes_in
from .._torch.options import neutral_options


class Weights(torch.nn.Module):
    """Shows an old state dict as its module would, without the prefixes of wrappers."""

    def __init__(self, weights: dict[Any, Any], source: Path, trainable_only: bool = False) -> None:
        super().__init__()
        if not weights or not all(isinstance(name, str) for name in weights):
            raise MalformedError(f"the model in {source} is no state dict")
        if classes := classes_in(without_code(weights)):
            raise UnsupportedError(
                f"the model in {source} holds objects of {', '.join(classes)}, whose code is not "
                "run. If you trust the file, load it in your own program, and save it with stepkeep"
            )
        weights = {re.sub(r"(?<![^.])_orig_mod\.", "", name): w for name, w in weights.items()}
        while all(name.startswith("module.") for name in weights):
            weights = {name.removeprefix("module."): w for name, w in weights.items()}
        for name, tensor in weights.items():
            if _seems_trained(tensor):
                self._parameters[name] = torch.nn.Parameter(tensor)
        if trainable_only:
            # Stands for those that the old routine left out. The save drops it, and records that.
            # Being empty, it leaves no fingerprint that the real ones would fail.
            frozen = torch.nn.Parameter(torch.zeros(0), requires_grad=False)
            weights["<frozen>"] = self._parameters["<frozen>"] = frozen
        self._weights = weights

    def state_dict(self, *_: Any, **__: Any) -> Any:
        return self._weights


def _seems_trained(value: object) -> bool:
    """The files do not tell parameters from buffers, and only a buffer may hold infinity."""
    if not isinstance(value, torch.Tensor) or not value.is_floating_point():
        return False
    return value.element_size() == 1 or not value.isinf().any()


def as_optimizer(state_dict: dict[str, Any]) -> dict[str, Any]:
    """An optimizer's state in the form that LibTorch reads too, with any `param_names` kept."""
    state, groups = state_dict.get("state"), state_dict.get("param_groups")
    if not (isinstance(state, dict) and isinstance(groups, list)):
        return state_dict
    entries = {str(key): entry for key, entry in state.items()}
    groups = [group | neutral_options(group) for group in groups]
    return {**state_dict, "state": entries, "param_groups": groups}


def generators_item(states: dict[str, Any]) -> DefaultGenerators:
    devices = states.get("cuda", [])
    devices = [devices] if isinstance(devices, torch.Tensor) else devices
    by_device = {"cpu": states["torch"]} if "torch" in states else {}
    by_device |= {f"cuda:{index}": state for index, state in enumerate(devices)}
    saved = GeneratorStates(states.get("python"), states.get("numpy"), by_device)
    return DefaultGenerators(lambda: saved)
