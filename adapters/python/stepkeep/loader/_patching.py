"""Changes what one object of a framework does, and no other of its class."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

_ABSENT = object()
_PLAIN_CLASS = "_stepkeep_plain_class"
# Accelerate's loaders hide `__class__` behind a property.
_set_class = vars(object)["__class__"].__set__


@contextmanager
def swapped(holder: object, name: str, value: object) -> Iterator[None]:
    members = vars(holder)
    own, members[name] = members.get(name, _ABSENT), value
    try:
        yield
    finally:
        if own is _ABSENT:
            members.pop(name, None)
        else:
            members[name] = own


def wrapped(
    holder: object, method: str, wrapper: Callable[..., Any]
) -> AbstractContextManager[None]:
    """Turns calls of one object's `method` into `wrapper(original, *arguments)`."""
    return swapped(holder, method, partial(wrapper, getattr(holder, method)))


def plain_class(value: object) -> Any:
    """The class that `value` had before `override`."""
    return vars(type(value)).get(_PLAIN_CLASS, type(value))


def override(target: object, **methods: Callable[[], Any]) -> Callable[[], None]:
    """Replaces methods such as `__iter__`, which Python looks up on the class, for `target` alone.
    Its clones, copies and pickles get its plain class. Returns what undoes the change."""
    plain = plain_class(target)

    def reduce(_protocol: int) -> Any:
        _set_class(target, plain)
        try:
            return target.__reduce_ex__(1)  # Later protocols insist on the class that it has.
        finally:
            _set_class(target, special)

    members = {name: staticmethod(method) for name, method in methods.items()} | {
        "__module__": plain.__module__,
        "__new__": lambda _, *arguments, **keywords: plain(*arguments, **keywords),
        "__reduce_ex__": staticmethod(reduce),
        _PLAIN_CLASS: plain,
    }
    special = type(plain)(plain.__name__, (plain,), members)
    _set_class(target, special)
    return lambda: _set_class(target, plain)
