"""Of all that differs from a Snapshot, what is state, as one value."""

import time
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from functools import partial
from typing import Any

from .._codec import arrays
from .._codec.structures import is_composite
from .._codec.tree import Json
from . import assignments, kinds
from .places import CONTENTS, Array, Attributes, Container, Place
from .snapshot import Root
from .values import ABSENT, HANDLE, NoStateError, ValueEncoder, node

Change = tuple[str, Place, Root]  # With its key.
CanStore = Callable[[Any, Root], bool]

_CLOCKS = (time.time, time.monotonic, time.perf_counter)
_NANO = 10**9


class Exemptions:
    """What changes, and yet belongs to one process."""

    def __init__(self) -> None:
        self._began = [clock() for clock in _CLOCKS]
        self._signals: set[str] = set()

    def note_signal_handlers(self) -> None:
        self._signals |= assignments.set_by_signal_handlers()

    def is_signal_flag(self, name: object, value: Any, first: Any) -> bool:
        is_flag = isinstance(value, bool) or (isinstance(value, int) and first in (None, False))
        return is_flag and type(first) is not int and name in self._signals

    def may_have_signal_flags(self, names: Collection[object]) -> bool:
        return any(each in names for each in self._signals)

    def covers(self, place: Attributes, name: str, value: Any, handles: set[str]) -> bool:
        """`handles` names the holder's attributes that have got one."""
        first, kind = place.firsts.get(name), type(place.live)
        if self.is_signal_flag(name, value, first if kinds.is_atom(first) else ABSENT):
            return True
        if isinstance(value, bool):
            return assignments.is_set_beside_a_handle(kind, name, handles)
        if kinds.is_atom(value) and assignments.is_always_set_with_a_handle(kind, name, handles):
            return True
        return self._is_recent(value) and assignments.is_set_beside_a_clock(kind, name)

    def _is_recent(self, value: Any) -> bool:
        if type(value) not in (int, float):
            return isinstance(value, datetime)
        if type(value) is int and value < _NANO:  # It is far more likely a count than an uptime.
            return False
        spans = zip(self._began, (clock() for clock in _CLOCKS), strict=True)
        return any(began - 1 <= value / unit <= now for began, now in spans for unit in (1, _NANO))


def encode_changes(
    changes: Iterable[Change],
    paths: dict[int, str],
    exemptions: Exemptions,
    can_store: CanStore,
    prefix: str = "",
    *,
    takes_all: bool = False,
    packs: bool = True,
) -> tuple[dict[str, Json], ValueEncoder]:
    """Returns the values by key, and the encoder with their arrays, named without `prefix`. With
    `takes_all`, a dict's unchanged members count too."""
    changes = list(changes)
    encoder = ValueEncoder(paths, set(), packs=packs)
    values = _Pass(encoder, exemptions, can_store, prefix, takes_all).encode(changes)
    if encoder.repeated:
        encoder = ValueEncoder(paths, encoder.repeated, packs=packs)
        values = _Pass(encoder, exemptions, can_store, prefix, takes_all).encode(changes)
    return values, encoder


@dataclass
class _Pass:
    _encoder: ValueEncoder
    _exemptions: Exemptions
    _can_store: CanStore
    _prefix: str
    _takes_all: bool
    _with_handles: list[str] = field(default_factory=list)  # Keys.

    def encode(self, changes: list[Change]) -> dict[str, Json]:
        values, lost = {}, []
        for key, place, root in changes:
            self._encoder.can_store = partial(self._can_store_in, root)
            try:
                values[key] = self._encode(key, place)
            except NoStateError:
                lost.append((key, place, root))
        self._with_handles += [key for key, _, _ in lost]
        for key, place, _ in changes:
            if key in values and isinstance(place, Attributes) and self._is_exempt(key, place):
                del values[key]
        # What such an attribute held at first is out of use, whatever was done to it until then.
        orphans = tuple(key + end for key, _, _ in lost for end in ".[")
        values = {key: each for key, each in values.items() if not key.startswith(orphans)}
        for key, place, root in lost:
            first, live = place.first(key), place.get(key)
            # A new dict of a class that cannot be stored leaves its members to the program's.
            if (
                isinstance(place, Attributes)
                and isinstance(live, dict)
                and type(first) is type(live)
            ):
                self._encoder.can_store = partial(self._can_store_in, root)
                with suppress(NoStateError):
                    values[key + CONTENTS] = self._encode_dict(key, dict(live), first)
        return values

    def _can_store_in(self, root: Root, array: Any) -> bool:
        return self._can_store(array, root)

    def _is_exempt(self, key: str, place: Attributes) -> bool:
        inside = (each for each in self._with_handles if each.startswith(place.path + "."))
        handles = {place.name_in(each).replace("[", ".").partition(".")[0] for each in inside}
        return self._exemptions.covers(place, place.name_in(key), place.get(key), handles)

    def _encode(self, key: str, place: Place) -> Json:
        encoder, value = self._encoder, place.get(key)
        name = key.removesuffix(CONTENTS).removeprefix(self._prefix)
        if isinstance(place, Array):
            return encoder.refer(value, name)
        if isinstance(place, Container) and isinstance(value, dict):
            changed = None if self._takes_all else place.changes_in(value)
            if changed is None:
                return self._encode_dict(key, value, place.firsts)
            return node("changes", self._encode_dict(key, changed, place.firsts))
        with encoder.attempt():
            if kinds.is_credential(key.rpartition(".")[2], value):
                raise NoStateError
            return encoder.encode(value, (name,))

    def _encode_dict(self, key: str, members: dict[Any, Any], firsts: Any) -> Json:
        """Its other members are state even if one is not."""
        encoder, pairs = self._encoder, []
        name = key.removesuffix(CONTENTS).removeprefix(self._prefix)
        if any(type(label) is int for label in filter(encoder.paths.__contains__, members)):
            raise NoStateError  # Its labels are ids, which another process does not share.
        if (
            encoder.are_json(members)
            and encoder.are_json(members.values(), members)
            and not self._exemptions.may_have_signal_flags(members)
        ):
            return encoder.encode_members(members, (name,))
        for label, member in members.items():
            with suppress(NoStateError):
                with encoder.attempt():
                    pairs.append([encoder.encode(label, (name, "key")), encoder.encode(HANDLE)])
                first = firsts.get(label)
                if kinds.is_atom(first) and self._exemptions.is_signal_flag(label, member, first):
                    continue
                try:
                    with encoder.attempt():
                        pairs[-1][1] = encoder.encode(member, (name, label))
                except NoStateError:
                    pairs[-1][1] = encoder.encode(HANDLE)
                    self._with_handles.append(key)
        is_plain = all(type(label) is str and not label.startswith("$") for label, _ in pairs)
        return dict(pairs) if is_plain else {"$dict": pairs}


def is_storable(array: Any, spec: Callable[[str, Any], object]) -> bool:
    """Raises UnsupportedError for a type that the format lacks."""
    if is_composite(array):
        return True
    if kinds.is_borrowed(array):
        return False
    spec("", array)
    return arrays.can_be_made(array) and not arrays.is_instance(array, "numpy", "memmap")
