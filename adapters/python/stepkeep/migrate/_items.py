"""Old state in the forms that a Checkpointer tracks."""

import argparse
import re
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from .. import MalformedError, UnsupportedError
from .._items.generators import DefaultGenerators, GeneratorStates
from .._old_files import Inert
from .._torch.options import neutral_options

_DEEPEST_CONFIG = 64


class Weights(torch.nn.Module):
    """Shows an old state dict as its module would, without the prefixes of wrappers."""

    def __init__(self, weights: dict[Any, Any], source: Path, trainable_only: bool = False) -> None:
        super().__init__()
        if not weights or not all(isinstance(name, str) for name in weights):
            raise MalformedError(f"the model in {source} is no state dict")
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
    """In the form that LibTorch reads too."""
    state, groups = state_dict.get("state"), state_dict.get("param_groups")
    if not (isinstance(state, dict) and isinstance(groups, list)):
        return state_dict
    entries = {str(key): entry for key, entry in state.items()}
    return {**state_dict, "state": entries, "param_groups": list(map(neutral_options, groups))}


def leaves(value: Any, depth: int = 0) -> Iterator[Any]:
    """An Inert is one, and so are those of its data."""
    if depth > _DEEPEST_CONFIG:
        raise UnsupportedError(f"the old config is nested deeper than {_DEEPEST_CONFIG} levels")
    if isinstance(value, Inert):
        yield value
        value = value.arguments, value.state
    if not isinstance(value, dict | list | tuple):
        yield value
        return
    for member in value.values() if isinstance(value, dict) else value:
        yield from leaves(member, depth + 1)


def generators_item(states: dict[str, Any]) -> DefaultGenerators:
    devices = states.get("cuda", [])
    devices = [devices] if isinstance(devices, torch.Tensor) else devices
    by_device = {"cpu": states["torch"]} if "torch" in states else {}
    by_device |= {f"cuda:{index}": state for index, state in enumerate(devices)}
    saved = GeneratorStates(states.get("python"), states.get("numpy"), by_device)
    return DefaultGenerators(lambda: saved)


def as_json(value: Any, depth: int = 0) -> Any:
    """A config as metadata. What JSON has no form for, such as a path or a dtype, becomes text."""
    if depth > _DEEPEST_CONFIG:
        raise UnsupportedError(f"the old config is nested deeper than {_DEEPEST_CONFIG} levels")
    match value:
        case argparse.Namespace() | SimpleNamespace():
            return as_json(vars(value), depth)
        case Inert(state=None, arguments=[only]):  # Such as an enum's value.
            return as_json(only, depth + 1)
        case Inert():
            return as_json(value.arguments if value.state is None else value.state, depth + 1)
        case dict():
            return {key: as_json(member, depth + 1) for key, member in value.items()}
        case list() | tuple():
            return [as_json(member, depth + 1) for member in value]
        case torch.Tensor() | np.ndarray() | np.generic():
            return as_json(value.tolist(), depth + 1)
        case None | int() | float():
            return value
    return str(value)
