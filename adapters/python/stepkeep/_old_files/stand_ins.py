"""What takes the place of the classes and functions that a file names, and of their objects."""

import argparse
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any


@dataclass(frozen=True)
class Code:
    """A class or a function, of which only the name is known."""

    name: str


@dataclass(eq=False, repr=False)
class Inert:
    """An object that was not made. It holds all that the file says about it."""

    class_name: str
    arguments: tuple[Any, ...] = ()
    is_called: bool = True  # If not, the arguments are those of `__new__`.
    state: Any = None
    members: dict[Any, Any] = field(default_factory=dict)  # As a subclass of dict has.
    elements: list[Any] = field(default_factory=list)  # As a subclass of list has.

    @property
    def attributes(self) -> dict[Any, Any]:
        """An object with slots has two dicts of them."""
        parts = self.state if isinstance(self.state, tuple) else [self.state]
        dicts = (part for part in parts if isinstance(part, dict))
        return {name: value for part in dicts for name, value in part.items()}


def leaves(value: Any) -> Iterator[Any]:
    """All in `value` that is no container. An Inert is a leaf, and so are those of its data."""
    pending, seen = [value], set()
    while pending:
        value = pending.pop()
        if isinstance(value, argparse.Namespace | SimpleNamespace):
            value = vars(value)
        if not isinstance(value, Inert | dict | list | tuple | set | frozenset | deque):
            yield value
        elif id(value) not in seen:
            seen.add(id(value))
            if isinstance(value, Inert):
                yield value
                pending += (value.arguments, value.state, value.members, value.elements)
            else:
                pending += [*value, *value.values()] if isinstance(value, dict) else value


def has_stand_ins(value: Any) -> bool:
    return any(isinstance(each, Code | Inert) for each in leaves(value))


def classes_in(value: Any) -> list[str]:
    """The names of the classes that have objects in `value` which were not made."""
    return sorted({each.class_name for each in leaves(value) if isinstance(each, Inert)})
