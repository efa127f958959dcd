"""Gives the objects in an old file the forms that their new owners take."""

import argparse
from collections import deque
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from .. import UnsupportedError
from .stand_ins import Code, Inert

_DEEPEST_CONFIG = 64


def as_state_dict(value: Any) -> Any:
    """The state of an object that was saved whole, such as a module. Other values pass through."""
    if isinstance(value, argparse.Namespace | SimpleNamespace):
        return vars(value)
    if not isinstance(value, Inert):
        return value
    attributes = value.attributes
    if attributes.keys() >= {"_parameters", "_buffers", "_modules"}:
        return _of_module(attributes)
    if attributes.keys() >= {"state", "param_groups"}:
        return _of_optimizer(attributes)
    if attributes.keys() >= {"optimizer", "last_epoch"}:
        return _of_scheduler(attributes)
    return value.members or attributes


def _of_module(module: dict[str, Any]) -> dict[str, Any]:
    unsaved = module.get("_non_persistent_buffers_set", ())
    own = {**module["_parameters"], **module["_buffers"]}
    weights = {name: each for name, each in own.items() if each is not None and name not in unsaved}
    for prefix, child in module["_modules"].items():
        weights |= {f"{prefix}.{name}": w for name, w in (as_state_dict(child) or {}).items()}
    return weights


def _of_optimizer(optimizer: dict[str, Any]) -> dict[str, Any]:
    groups = optimizer["param_groups"]
    parameters = (parameter for group in groups for parameter in group["params"])
    positions = {id(parameter): position for position, parameter in enumerate(parameters)}
    return {
        "state": {positions.get(id(key), key): entry for key, entry in optimizer["state"].items()},
        "param_groups": [
            group | {"params": [positions[id(each)] for each in group["params"]]}
            for group in groups
        ],
    }


def _of_scheduler(scheduler: dict[str, Any]) -> dict[str, Any]:
    state = {name: value for name, value in scheduler.items() if name != "optimizer"}
    if "_schedulers" in state:
        state["_schedulers"] = list(map(as_state_dict, state["_schedulers"]))
    if (
        "lr_lambdas" in state
    ):  # Of a function, LambdaLR saves None, and of an object its attributes.
        state["lr_lambdas"] = [
            each.attributes if isinstance(each, Inert) else None for each in state["lr_lambdas"]
        ]
    return state


def without_code(state: Any) -> Any:
    """Drops, in place, the members that are classes or functions, such as the method that
    OneCycleLR used to save. The program has its own. A key that is a class becomes its name."""
    for members in _dicts_in(state):
        _drop(members, Code, type)
        for key in [key for key in members if isinstance(key, Code)]:
            members[key.name.rpartition(".")[2]] = members.pop(key)
    return state


def drop_objects(state: Any) -> list[str]:
    """Drops, in place, the members that are objects which were not made. Returns their keys."""
    return [str(key) for members in _dicts_in(state) for key in _drop(members, Inert)]


def _dicts_in(state: Any) -> Iterator[dict[Any, Any]]:
    pending, seen = [state], set()
    while pending:
        value = pending.pop()
        if isinstance(value, dict | list | tuple) and id(value) not in seen:
            seen.add(id(value))
            if isinstance(value, dict):
                yield value
            pending += value.values() if isinstance(value, dict) else value


def _drop(members: dict[Any, Any], *kinds: type) -> list[Any]:
    def is_one(value: Any) -> bool:
        is_sequence = isinstance(value, list | tuple)
        return any(isinstance(each, kinds) for each in (value if is_sequence else [value]))

    keys = [key for key, member in members.items() if is_one(member)]
    for key in keys:
        del members[key]
    return keys


def as_json(config: Any, *, keep_tensors: bool = False) -> Any:
    """What JSON has no form for, such as a path or a dtype, becomes text. A reference to what
    encloses it, as to a parent, becomes None."""
    taken: set[int] = set()  # What is being converted, and what has turned out to be in a cycle.
    cycles = 0

    def convert(value: Any, depth: int) -> Any:
        nonlocal cycles
        if depth > _DEEPEST_CONFIG:
            raise UnsupportedError(f"the old config is nested deeper than {_DEEPEST_CONFIG} levels")
        if keep_tensors and isinstance(value, torch.Tensor):
            return value
        if id(value) in taken:
            cycles += 1
            return None
        taken.add(id(value))
        before = cycles
        match data := _data_of(value):
            case dict():
                result: Any = {_key(key): convert(each, depth + 1) for key, each in data.items()}
            case list() | tuple() | deque():
                result = [convert(each, depth + 1) for each in data]
            case None | bool() | int() | float():
                result = data
            case _:
                result = str(data) if data is value else convert(data, depth + 1)
        if cycles == before:
            taken.discard(id(value))
        return result

    return convert(config, 0)


def _key(key: Any) -> Any:
    return key if type(key) in (str, int) else str(as_json(key))


def _data_of(value: Any) -> Any:
    match value:
        case argparse.Namespace() | SimpleNamespace():
            return vars(value)
        case Code():
            return value.name
        case type():
            return f"{value.__module__}.{value.__qualname__}"
        case Inert(members=members) if members:
            return value.attributes | members
        case Inert(elements=elements) if elements:
            return value.attributes | {"elements": elements}
        case Inert(arguments=[only], state=None):  # Such as an enum's value.
            return only
        case Inert():
            return value.attributes or value.state or value.arguments or {}
        case set() | frozenset():
            return sorted(value, key=str)
        case torch.Tensor() | np.ndarray() | np.generic():
            return value.tolist()
    return value
