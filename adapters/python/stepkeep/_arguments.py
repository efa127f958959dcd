"""Python's arguments as C's. ctypes alone would cut text at a NUL, and wrap a large integer."""

import operator
import os
from collections.abc import Mapping
from typing import Any, SupportsIndex

from ._errors import Error, InvalidUseError, UnsupportedError
from ._state import dump
from ._tree import encode_value, plain

Which = str | int | os.PathLike[str]


def text(value: Any, what: str) -> bytes:
    try:
        encoded = os.fsencode(value)
    except (TypeError, UnicodeError):
        raise InvalidUseError(f"{what} must be text, not {value!r}") from None
    if b"\0" in encoded:
        raise InvalidUseError(f"{what} {value!r} holds a NUL")
    return encoded


def require_callable(value: object, what: str) -> None:
    if not callable(value):
        raise InvalidUseError(f"{what} must be callable, not {value!r}")


def step(value: SupportsIndex) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise InvalidUseError(f"a step must be an integer, not {value!r}") from None
    if number.bit_length() > 63:
        raise InvalidUseError("the step does not fit into 64 bits")
    return number


def which(value: Which) -> bytes:
    if isinstance(value, os.PathLike):  # Never to be taken for "best", a step or a tag.
        return text(os.path.join(os.curdir, value), "the checkpoint")
    return text(value if isinstance(value, str) else str(step(value)), "the checkpoint")


def options(values: Mapping[str, object], what: str, error: type[Error] = InvalidUseError) -> bytes:
    try:
        return dump(encode_value(plain(values), what))
    except UnsupportedError as refusal:
        raise error(str(refusal)) from None


def metrics(values: Mapping[str, Any]) -> dict[bytes, float]:
    numbers = {}
    for name, value in values.items():
        try:
            number = float(value.item() if hasattr(value, "item") else value)
        except (TypeError, ValueError, RuntimeError):
            raise InvalidUseError(f"the metric {name!r} is no single number: {value!r}") from None
        numbers[text(name, "a metric's name")] = number
    return numbers
