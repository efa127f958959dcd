"""JSON as text, of which some parts write themselves."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from itertools import chain
from typing import Any

Json = Any

# No value has this text: a key that starts with `$` is stored in a pair, and a quote is escaped.
_GAP, _GAP_TEXT = {"$gap": 0}, b'{"$gap":0}'


@dataclass(eq=False)
class Text:
    """Stands in a value for a part that writes its own JSON."""

    write: Callable[[], bytes] = bytes


def split(value: Json) -> tuple[list[bytes], list[Text]]:
    """The value's `Text` parts, and its own text before, between and after them."""
    parts: list[Text] = []

    def leave_gap(part: object) -> Json:
        if not isinstance(part, Text):
            raise TypeError(f"a {type(part).__name__} is no JSON")
        parts.append(part)
        return _GAP

    text = json.dumps(
        value, separators=(",", ":"), allow_nan=False, check_circular=False, default=leave_gap
    ).encode()
    return text.split(_GAP_TEXT) if parts else [text], parts


def join(around: list[bytes], parts: list[bytes]) -> bytes:
    return b"".join(chain.from_iterable(zip(around, [*parts, b""], strict=True)))


def dump(value: Json) -> bytes:
    around, parts = split(value)
    return join(around, [each.write() for each in parts])


def dump_each(values: list[Json]) -> list[bytes]:
    """As `dump` for each, in one call of the encoder."""
    if not values:
        return []
    separator = b"\0"  # JSON has none.
    separated = [Text(lambda: separator)] * (2 * len(values) - 1)
    separated[::2] = values
    return dump(separated)[1:-1].split(b"," + separator + b",")
