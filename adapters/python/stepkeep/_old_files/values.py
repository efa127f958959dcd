"""Turns the stand-ins of containers, numbers and arrays into plain ones, by how they were pickled."""

from collections import deque
from enum import Enum
from typing import Any

import numpy as np
import torch

from .stand_ins import Code, Inert, leaves

_PLAIN_TENSORS: tuple[Any, ...] = (torch._utils._rebuild_tensor_v2, torch._utils._rebuild_tensor_v3)
_OTHER = object()


class Simplifier:
    """Replaces the stand-ins in a value. Shared parts stay shared, and cycles are kept."""

    def __init__(self) -> None:
        self._done: dict[int, tuple[Any, Any]] = {}  # It holds the originals, to keep their ids.

    def __call__(self, value: Any) -> Any:
        if id(value) in self._done:
            return self._done[id(value)][1]
        if isinstance(value, Inert):
            return self._object(value)
        if isinstance(value, dict):
            return self._fill(self._note(value, value), dict(value))
        if isinstance(value, list | deque):
            elements = list(value)
            self._note(value, value).clear()
            value.extend(map(self, elements))
        elif type(value) in (tuple, set, frozenset):
            return self._note(value, type(value)(map(self, value)))
        elif hasattr(value, "__dict__") and not (callable(value) or isinstance(value, Code | Enum)):
            self(vars(value))
        return value

    def _note(self, original: Any, result: Any) -> Any:
        self._done[id(original)] = original, result
        return result

    def _fill(self, target: dict[Any, Any], members: dict[Any, Any]) -> dict[Any, Any]:
        target.clear()
        for key, member in members.items():
            plain = self(key)
            target[key if isinstance(plain, dict | list) else plain] = self(member)
        return target

    def _object(self, inert: Inert) -> Any:
        self._note(inert, inert)
        if (wrapped := _wrapped_by(inert)) is not _OTHER:
            return self._note(inert, self(wrapped))
        inert.arguments, inert.state = self(inert.arguments), self(inert.state)
        inert.members, inert.elements = self(inert.members), self(inert.elements)
        for convert in (_as_array, _as_tensor, _as_function, _as_builtin):
            if (value := convert(inert)) is not _OTHER:
                return self._note(inert, value)
        return inert


def _as_tensor(inert: Inert) -> Any:
    package, name = inert.class_name.split(".")[0], inert.class_name.split(".")[-1]
    match package, name, inert.arguments:
        case "torch", "_rebuild_device_tensor_from_numpy", [array, dtype, *_]:
            return torch.from_numpy(array).to(dtype)
        case "torch", "_rebuild_from_type" | "_rebuild_from_type_v2", [make, _, parts, state]:
            # A subclass that has tensors as attributes, such as scales, is more than its numbers.
            if make in _PLAIN_TENSORS and not _holds_tensors(state):
                return make(*parts)
    return _OTHER


def _holds_tensors(value: Any) -> bool:
    return any(isinstance(each, torch.Tensor) for each in leaves(value))


def _wrapped_by(inert: Inert) -> Any:
    attributes = inert.attributes
    if attributes.keys() == {"data"} and isinstance(attributes["data"], dict | list):
        return attributes["data"]  # A UserDict or a UserList.
    if inert.class_name.startswith("omegaconf."):  # Hydra's configs wrap each value in a node.
        return attributes.get("_content", attributes.get("_val", _OTHER))
    return _OTHER


def _as_array(inert: Inert) -> Any:
    """NumPy has moved these functions between its versions, and has kept their arguments."""
    if not inert.class_name.startswith("numpy."):
        return _OTHER
    match inert.class_name.rpartition(".")[2], inert.arguments, inert.state:
        case "dtype", [str(code), *_], [_, str(order), None, None, None, _, _, _]:
            return np.dtype("O" if code.startswith("O") else order + code)
        case "scalar", [np.dtype() as dtype, bytes() | str() as data], _:
            return _from_bytes(data, dtype)[0] if dtype.itemsize else dtype.type()
        case "_reconstruct", _, [_, shape, np.dtype(), _, list(objects)]:
            return objects if len(shape) == 1 else np.fromiter(objects, "O").reshape(shape).tolist()
        case "_reconstruct", _, [_, shape, np.dtype() as dtype, is_fortran, data]:
            return _from_bytes(data, dtype).reshape(shape, order="F" if is_fortran else "C")
        case "_frombuffer", [data, np.dtype() as dtype, shape, "C" | "F" as order], _:
            return _from_bytes(data, dtype).reshape(shape, order=order)
    return _OTHER


def _from_bytes(data: bytes | str, dtype: np.dtype[Any]) -> Any:
    data = data.encode("latin1") if isinstance(data, str) else data
    return np.frombuffer(data, dtype).astype(dtype.newbyteorder("="))


def _as_function(inert: Inert) -> Any:
    match inert.class_name, inert.arguments:
        case "builtins.getattr", [Code(owner) | Inert(owner), str(name)]:
            return Code(f"{owner}.{name}")
        case "functools.partial", [Code() as function]:
            return function
    return _OTHER


def _as_builtin(inert: Inert) -> Any:
    """The value of a subclass of a built-in type, unless it has more to say in attributes."""
    if inert.members or inert.elements:
        content = inert.members or inert.elements
        own = {name: each for name, each in inert.attributes.items() if name not in inert.members}
        has_more = _holds_tensors(own) or any(not str(name).startswith("_") for name in own)
        return _OTHER if has_more else content
    match inert.class_name, inert.is_called, inert.arguments:
        case "collections.defaultdict", _, _:
            return {}
        case "copyreg._reconstructor", _, [Code(name), _, content]:  # Protocols 0 and 1.
            inert.class_name, inert.arguments = name, ()
            return _OTHER if content is None else content
        case _, False, [int() | float() | str() | bytes() | tuple() as value]:
            return value
        case _, False, [_, _, *_] if inert.state is None:  # A named tuple.
            return inert.arguments
    return _OTHER
