"""What a Checkpointer tracks: in which order, under which names, and what comes along."""

import warnings
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from .._binding.errors import InvalidUseError
from .._codec import arguments
from .._codec.tree import Json
from .._items.generators import DefaultGenerators
from .._items.sharing import unwrap
from .._items.state import Item
from .._torch.optimizer_hooks import OptimizerHooks
from . import make_item
from .engines import parts_of
from .exits import Updates
from .session import Session

_GENERATORS = "rng"


class Tracked:
    def __init__(self, session: Session, hooks: OptimizerHooks | None) -> None:
        """With `hooks`, each optimizer waits for an overlapping save."""
        self._session = session
        self._hooks = hooks
        self._holders: dict[str, Item] = {}  # The items but for optimizers, which refer to them.
        self._following: dict[str, Item] = {}
        self._schedules: dict[int, Any] = {}
        self.updates = Updates()

    def add(self, items: Mapping[str, Any]) -> None:
        parts = {
            part: each
            for name, value in items.items()
            for part, each in parts_of(name, value).items()
        }
        given = items.keys()
        items = parts | {name: items[name] for name in items.keys() & parts.keys()}
        for name in parts.keys() - given:
            scheduler = name.removesuffix("optimizer") + "scheduler"
            groups = getattr(parts[name], "param_groups", [{}])
            if "initial_lr" in groups[0] and scheduler not in items:
                warnings.warn(
                    f"stepkeep: the engine does not hold its scheduler; track it as {scheduler!r} "
                    "in the same call, or a resume will start the schedule afresh",
                    stacklevel=3,
                )
        unwrapped = [(name, *unwrap(given)) for name, given in items.items()]
        for name, value, sharing in sorted(unwrapped, key=lambda each: make_item.rank(each[1])):
            try:
                if name == _GENERATORS and not isinstance(value, DefaultGenerators):
                    raise InvalidUseError("the default generators have that name; choose another")
                item = make_item.sharded_item(value, self._holders) if sharing is None else None
                item = item or make_item.make_item(value, self._holders, self._schedules)
            except InvalidUseError as refusal:
                raise InvalidUseError(f"cannot track {name!r}: {refusal}") from None
            if sharing is not None:
                item.sharing = sharing
            record = partial(self._record, name, item, make_item.optimizer_in(value))
            self._session.track(arguments.text(name, "the name"), item, record)

    def _record(self, name: str, item: Item, optimizer: Any) -> None:
        if item.follows_the_loop:
            self._following[name] = item
        if optimizer is None:
            self._holders[name] = item
            return
        self.updates.watch(optimizer)
        if self._hooks is not None:
            self._hooks.hook(optimizer)

    def add_generators(self) -> None:
        """Call it last, so that the generators are restored after whatever might draw from them."""
        if self._holders and _GENERATORS not in self._holders:
            self.add({_GENERATORS: DefaultGenerators()})

    def has_any(self, *names: str) -> bool:
        return not self._holders.keys().isdisjoint(names)

    @property
    def has_loader(self) -> bool:
        return bool(self._following)

    def contract_beside(self, weights: Path, name: str) -> Json:
        item = self._holders.get(name)
        return item.contract_beside(weights) if item else None

    def note_step(self, step: int) -> None:
        for name, item in self._following.items():
            item.note_step(name, step)

    def note_epoch_end(self) -> None:
        for item in self._following.values():
            item.note_epoch_end()

    def clear(self) -> None:
        self._following.clear()
        self._holders.clear()
        self._schedules.clear()
        self.updates.clear()
        if self._hooks is not None:
            self._hooks.unhook()
