"""Encodes a tree of many tensors again, without a call for each.

From one save to the next, such a tree keeps its structure, and with it the names of its tensors
and most of its text. Each time, the whole structure is compared, the tensors are taken from the
live tree, and all other values are encoded anew. So a template holds no state.
"""

from collections import OrderedDict, deque
from dataclasses import dataclass
from typing import Any

from .._binding.bridge import catcher
from .exchange import exchange
from .text import Json, Text, dump_each, join, split
from .tree import Encoder, Path

_FEWEST_TENSORS = 16


@dataclass(frozen=True)
class Outline:
    structure: object
    """See `catcher.outline`."""
    tensors: list[Any]
    others: list[Any]


def outline_of(value: Any) -> Outline | None:
    if exchange().table is None:
        return None
    found = catcher.outline(exchange(), OrderedDict, value)
    return None if found is None else Outline(*found)


class _GapEncoder(Encoder):
    def __init__(self) -> None:
        super().__init__()
        self.paths: list[Path] = []

    def encode(self, value: Any, path: Path = ()) -> Json:
        if type(value) is not Text:
            return super().encode(value, path)
        self.paths.append(path)
        return value


def _with_gaps(value: Any, others: deque[Any]) -> Any:
    if others and value is others[0]:
        others.popleft()
        return Text()
    if isinstance(value, dict):
        return type(value)((key, _with_gaps(each, others)) for key, each in value.items())
    if isinstance(value, list | tuple):
        return type(value)(_with_gaps(each, others) for each in value)
    return value


class Template:
    """For one tree, which always has the same path."""

    def __init__(self) -> None:
        self.key: object = None
        """Of the last tree, if it had no arrays but plain tensors. It is equal for two trees only
        if their structures are."""
        self._form: _Form | None = None

    def encode(self, encoder: Encoder, value: Any, path: Path = ()) -> Json:
        """As `encoder.encode`, but it may return a `Text`."""
        self.key = None
        outline = None if encoder.arrays or encoder.objects else outline_of(value)
        if outline is None or len(outline.tensors) < max(_FEWEST_TENSORS, len(outline.others)):
            return encoder.encode(value, path)
        form, ids = self._form, list(map(id, outline.tensors))
        first_names = form.first_names_for(outline, ids) if form else None
        if form is None or first_names is None:
            form = self._form = _Form(value, outline, path)
            first_names = form.first_names_for(outline, ids)
        if first_names is None:  # Another thread is changing the tree.
            return encoder.encode(value, path)
        encoder.adopt(dict(zip(form.names, outline.tensors, strict=True)), first_names)
        encoder.parameters |= form.parameters
        others = list(map(encoder.encode, outline.others, form.paths))
        if encoder.has_renamed:  # Which array keeps a name depends on their order.
            encoder.clear()
            return encoder.encode(value, path)
        if len(encoder.arrays) == len(form.names):
            self.key = outline.structure
        return Text(lambda: join(form.around, dump_each(others)))


class _Form:
    """What the trees of one structure have in common."""

    def __init__(self, value: Any, outline: Outline, path: Path) -> None:
        encoder = _GapEncoder()
        self.around, _ = split(encoder.encode(_with_gaps(value, deque(outline.others)), path))
        self.paths, self.parameters = encoder.paths, encoder.parameters
        self.names = list(encoder.arrays)
        self._structure = outline.structure
        ids = list(map(id, encoder.arrays.values()))
        self._first_names = list(map(self._first_names_of(ids).get, ids))

    def _first_names_of(self, ids: list[int]) -> dict[int, str]:
        return dict(zip(reversed(ids), reversed(self.names), strict=True))

    def first_names_for(self, outline: Outline, ids: list[int]) -> dict[int, str] | None:
        """Each tensor's first name by its id. None unless the tree fits, also in which of its
        tensors are one object."""
        counts = len(ids), len(outline.others)
        if outline.structure != self._structure or counts != (len(self.names), len(self.paths)):
            return None
        first_names = self._first_names_of(ids)
        return first_names if list(map(first_names.get, ids)) == self._first_names else None
