"""Carries exceptions across the library, and runs the loops that are too slow in Python. It is
compiled from adapters/python/src. `exchange` is a `_codec.exchange.Exchange`."""

from collections.abc import Callable, Collection, Iterable
from typing import Any

from .errors import Error

def wrap(
    function: Callable[..., int | None],
    caught: list[BaseException],
    refusal_type: type[Error],
    error_create: int,
    /,
) -> Callable[..., int | None]:
    """Returns a form of `function` that answers with a `stepkeep_error` where that would raise.

    A `refusal_type` becomes an error of its code and text. Any other exception is also added to
    `caught`, unless that has one already. So is the exception of a signal that was pending, and
    `function` then still runs. `error_create` is the address of `stepkeep_error_create`.
    """

def call(
    function: Callable[..., int | None],
    arguments: tuple[object, ...],
    result: list[int | None],
    caught: list[BaseException],
    /,
) -> int | None:
    """Adds the answer of `function` to `result`, and returns it unless `caught` has an exception.

    That exception is taken out and raised. No signal's handler runs between these steps.
    """

def check_until_shutdown() -> int:
    """The address of an interrupt check, or a `release`, whose `user` is the address of another.

    It calls that one until the interpreter shuts down, and is safe on a daemon thread.
    """

def add_tensors(
    exchange: tuple[Any, ...],
    state_add: int,
    state: int,
    names: tuple[str, ...],
    arrays: tuple[Any, ...],
    roles: tuple[int, ...],
    stream_of: Callable[[int], int | None],
    defer: Callable[[Any, Any], tuple[int, int, int]] | None,
    add_other: Callable[[str, Any, Any], object],
    /,
) -> int:
    """Calls `stepkeep_state_add` for each plain tensor, and `add_other` for the rest, in order.

    Returns the library's first error, or 0. `stream_of` gives a CUDA device's stream, or None if
    the library cannot copy from it. `defer` gives `owner`, `release` and `has_changed`.
    """

def outline(
    exchange: tuple[Any, ...], ordered_dict: type, value: Any, /
) -> tuple[object, list[Any], list[Any]] | None:
    """Returns a tree's structure, its plain tensors, and its largest parts without one, in order.

    Two structures are equal only if they have the same dicts, lists and tuples with the same keys,
    around tensors of the same dtype, shape and kind of device, of which the same are parameters.
    None if the tree is nested too deeply.
    """

def sample(exchange: tuple[Any, ...], tensor: Any, per_axis: int, /) -> bytes | None:
    """The elements at each `max(1, length // per_axis)`-th place of every axis, in row-major order.

    None unless it is a plain tensor in host memory.
    """

def kinds_in(values: Iterable[Any], /) -> int:
    """The flags of `_codec.scalars.Kinds` that apply to some value. It stops at a `NO_SCALAR`."""

def pack(values: Collection[Any], /) -> tuple[bytearray, bytearray] | None:
    """Eight bytes for each value, and the letter of its type. None if one has no such type."""

def unpack(words: Any, letters: Any, /) -> list[Any]:
    """Reverses `pack`, from two buffers. A single letter stands for all."""
