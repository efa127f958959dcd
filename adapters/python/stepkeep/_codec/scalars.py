"""Rows of scalars, which are not worth a call each. A long row of numbers is stored as bytes:

    {"$numbers": {"type": "d", "values": {"$tensor": "losses"}}}

docs/reference/format.md has the details.
"""

import base64
from collections.abc import Callable, Collection, Iterable
from functools import partial
from itertools import chain
from typing import Any

from .._binding.bridge import catcher
from .text import Json, Text, dump

FEWEST_PACKED = 1024
AS_BYTES = "as_bytes"
"""In a reference to a tensor, it asks for a buffer that is filled at once."""


class Kinds:
    """The flags of `catcher.kinds_in`."""

    JSON_NUMBER = 1
    """None, a bool, a finite float, or an int of 64 bits."""
    JSON_TEXT = 2
    TAG_TEXT = 4
    """Text that starts with `$`, and so can be no key."""
    OTHER_SCALAR = 8
    """Another int, float or str."""
    NO_SCALAR = 16

    JSON = JSON_NUMBER | JSON_TEXT | TAG_TEXT
    SCALAR = JSON | OTHER_SCALAR


def has_only(kinds: int, values: Iterable[Any]) -> bool:
    return not catcher.kinds_in(values) & ~kinds


class Packed:
    """A row of numbers. Its `node` is complete once `place` has said where the bytes go."""

    def __init__(self, name: str, words: bytearray, letters: bytearray, width: int) -> None:
        """With a `width`, the row's elements are tuples of that many numbers."""
        self._name, self._words, self._letters = name, words, letters
        self._parts: dict[str, Json] = {"tuples_of": width} if width else {}
        self._value: Json = {"$numbers": self._parts}
        self.node: Json = Text(lambda: dump(self._value))

    def place(self, collect: Callable[[Any, str], str] | None) -> None:
        """`collect` takes a buffer for a tensor, and names that. Without it, they go in the text."""
        words, letters, parts = self._words, self._letters, self._parts
        if collect is None and self._are_digits_shorter():  # A value's text has a limit.
            numbers = catcher.unpack(words, letters)
            if has_only(Kinds.JSON_NUMBER, numbers):
                self._value = {"$numbers": parts | {"values": numbers}} if parts else numbers
                return

        def stored(buffer: Any, name: str) -> Json:
            if collect is None:
                return Text(partial(_in_base64, buffer))
            return {"$tensor": collect(buffer, name)}

        if letters == letters[:1] * len(letters):
            parts["type"] = chr(letters[0])
        else:
            parts["types"] = stored(memoryview(letters), f"{self._name}.types")
        view = memoryview(words)
        parts["values"] = stored(
            view.cast("d") if parts.get("type") == "d" else view.cast("q"), self._name
        )

    def _are_digits_shorter(self) -> bool:
        """Than base64, by a sample."""
        letters = self._letters
        if b"d" not in letters:
            return True
        stride = len(letters) // 64 | 1
        sample = catcher.unpack(
            bytes(memoryview(self._words).cast("q")[::stride]), letters[::stride]
        )
        return len(repr(sample)) < 11 * len(sample)


def pack(values: Collection[Any], name: str) -> Packed | None:
    """None unless they are numbers, or tuples that each have as many. There must be some."""
    width = 0
    if type(first := next(iter(values))) is tuple and first and has_only(Kinds.SCALAR, first):
        if set(map(type, values)) != {tuple} or set(map(len, values)) != {width := len(first)}:
            return None
        values = list(chain.from_iterable(values))
    packed = catcher.pack(values)
    return None if packed is None else Packed(name, *packed, width)


def _in_base64(buffer: Any) -> bytes:
    return b'"%b"' % base64.b64encode(buffer)


def unpack(parts: Json, resolve: Callable[[Json], Any]) -> list[Any]:
    """If `resolve` only looks at the references and gives None, the row is empty."""

    def buffer(part: Json) -> Any:
        return base64.b64decode(part) if type(part) is str else resolve(part | {AS_BYTES: True})

    numbers: list[Any]
    if type(parts["values"]) is list:
        numbers = parts["values"].copy()
    else:
        words = buffer(parts["values"])
        letters = parts["type"].encode() if "type" in parts else buffer(parts["types"])
        numbers = [] if words is None else catcher.unpack(words, letters)
    if "tuples_of" not in parts or not numbers:
        return numbers
    if not 0 < parts["tuples_of"] <= len(numbers):
        raise ValueError(f"{len(numbers)} numbers are no tuples of {parts['tuples_of']}")
    return list(zip(*[iter(numbers)] * parts["tuples_of"], strict=True))
