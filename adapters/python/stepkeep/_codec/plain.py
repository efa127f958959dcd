"""Settings and contracts, where only the meaning counts: a tuple is a list, and a path is text."""

import os
from collections.abc import Iterator, Mapping, Sequence, ValuesView
from collections.abc import Set as AbstractSet
from dataclasses import fields, is_dataclass
from datetime import timedelta
from enum import Enum
from itertools import islice
from types import SimpleNamespace
from typing import Any

from .._binding.errors import UnsupportedError
from .arrays import is_array, is_instance
from .scalars import Kinds, has_only
from .tree import DEEPEST

_LONGEST_ITERATOR = 1_000_000


def plain(value: Any, depth: int = 0) -> Any:
    """What has no plain meaning is returned as it is, for the encoder to keep or refuse."""
    if isinstance(value, tuple | list) and has_only(Kinds.SCALAR, value):
        return list(value)
    if depth > DEEPEST:
        raise UnsupportedError(f"a value is nested deeper than {DEEPEST} levels, or holds itself")
    if is_dataclass(type(value)):
        value = {field.name: getattr(value, field.name) for field in fields(value)}
    elif isinstance(value, SimpleNamespace) or is_instance(value, "argparse", "Namespace"):
        value = vars(value)
    if isinstance(value, Mapping):
        members = {_single(key): plain(member, depth + 1) for key, member in value.items()}
        # With other keys than text it is stored as a list of pairs, whose order would count.
        has_text_keys = all(type(key) is str and not key.startswith("$") for key in members)
        return (
            members if has_text_keys else {key: members[key] for key in sorted(members, key=repr)}
        )
    if isinstance(value, AbstractSet):
        return sorted((plain(element, depth + 1) for element in value), key=repr)
    if isinstance(value, Iterator | range):
        value = list(islice(value, _LONGEST_ITERATOR + 1))
        if len(value) > _LONGEST_ITERATOR:
            raise UnsupportedError(
                f"an iterator or a range has more than {_LONGEST_ITERATOR:,} elements"
            )
    if isinstance(value, Sequence | ValuesView) and not isinstance(value, str | bytes):
        return [plain(element, depth + 1) for element in value]
    return _single(value)


def _single(value: Any) -> Any:
    if isinstance(value, str):  # Such as a StrEnum, or `torch.__version__`.
        return str.__str__(value)
    if isinstance(value, Enum):
        return value.name
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if isinstance(value, timedelta):
        return value.total_seconds()
    if is_array(value) or is_instance(value, "numpy", "generic"):
        return value.tolist()
    if isinstance(value, int | float) and not isinstance(value, bool):
        return int(value) if isinstance(value, int) else float(value)
    return value
