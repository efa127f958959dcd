"""What a Checkpointer tracks: in which order, under which names, and what comes along."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from . import _arguments, _items
from ._errors import InvalidUseError
from ._generators import DefaultGenerators
from ._overlap import Fences
from ._session import Session
from ._sharing import unwrap
from ._state import Item

_GENERATORS = "rng"


class Tracked:
    def __init__(self, session: Session, fences: Fences | None) -> None:
        """`fences` are to hook each optimizer."""
        self._session = session
        self._fences = fences
        self._holders: dict[str, Item] = {}  # The items but for optimizers, which refer to them.

    def add(self, items: Mapping[str, Any]) -> None:
        unwrapped = [(name, *unwrap(given)) for name, given in items.items()]
        for name, value, sharing in sorted(unwrapped, key=lambda each: _items.rank(each[1])):
            try:
                if name == _GENERATORS and not isinstance(value, DefaultGenerators):
                    raise InvalidUseError("the default generators have that name; choose another")
                item = _items.make_item(value, self._holders)
            except InvalidUseError as refusal:
                raise InvalidUseError(f"cannot track {name!r}: {refusal}") from None
            if sharing is not None:
                item.sharing = sharing
            record = partial(self._record, name, item, _items.optimizer_in(value))
            self._session.track(_arguments.text(name, "the name"), item, record)

    def _record(self, name: str, item: Item, optimizer: Any) -> None:
        if optimizer is None:
            self._holders[name] = item
        elif self._fences is not None:
            self._fences.hook(optimizer)

    def add_generators(self) -> None:
        """As late as can be, so that they are restored after whatever might draw from them."""
        if self._holders and _GENERATORS not in self._holders:
            self.add({_GENERATORS: DefaultGenerators()})

    def clear(self) -> None:
        self._holders.clear()
        if self._fences is not None:
            self._fences.unhook()
