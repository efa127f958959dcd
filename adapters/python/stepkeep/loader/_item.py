"""A place in the data, as an item."""

from collections.abc import Callable
from typing import Any, Protocol

from torch.utils.data import IterableDataset

from .._binding.abi import Sharing
from .._items.objects import TreeItem
from .._items.state import Item, RankChange
from . import _loop
from ._datasets import TrackedStream
from ._follow import follow, has_state, is_loader
from ._place import Place, report, warn
from ._wrappers import AcceleratePlace


class HasPlace(Protocol):
    def state_dict(self) -> dict[str, Any]: ...
    def check_state(self, state: Any) -> None: ...
    def load_state_dict(self, state: Any, change: RankChange | None = None) -> list[str]: ...


class PlaceItem(TreeItem):
    sharing = Sharing.PER_RANK

    def __init__(self, holder: HasPlace) -> None:
        super().__init__(
            holder.state_dict,
            lambda state: report(holder.load_state_dict(state)),
            holder.check_state,
        )
        self._holder = holder

    def reshard(self, first: Callable[[], Any], change: RankChange) -> bool:
        losses = self._holder.load_state_dict(first(), change)
        report(losses, change)
        return not losses or getattr(self._holder, "is_restored", False)


class LoopsLoaderItem(PlaceItem):
    """The item for a loop of the user's. It warns if the loop iterates another loader."""

    follows_the_loop = True
    _STEPS_TO_WAIT = 2

    def __init__(self, place: Place | TrackedStream) -> None:
        super().__init__(place)
        self._place = place
        self._handed_out = self._at_start = place.handed_out
        self._steps = self._idle_steps = self._last_step = 0
        self._watches_advance = True
        self._watches_accumulation = isinstance(place, AcceleratePlace)

    def note_step(self, name: str, step: int) -> None:
        if step == self._last_step:
            return
        self._steps, self._last_step = self._steps + 1, step
        place = self._place
        # A loop may well take many steps on one batch.
        is_in_use = (
            isinstance(place, Place) and place.loop.is_open and place.handed_out > self._at_start
        )
        has_advanced, self._handed_out = place.handed_out > self._handed_out, place.handed_out
        is_in_use |= isinstance(place, TrackedStream) and place.handed_out > self._at_start
        self._idle_steps = 0 if has_advanced or is_in_use else self._idle_steps + 1
        if self._watches_advance and self._idle_steps == self._STEPS_TO_WAIT:
            self._watches_advance = False
            warn(
                f"tracked as {name!r} has not advanced in {self._idle_steps} steps, so a resume "
                "would repeat or miss examples. Track the very loader that the loop iterates, after "
                "`prepare` or `setup_dataloaders` and before `iter`, and without itertools.cycle"
            )
        if (
            self._watches_accumulation
            and self._steps > 1
            and getattr(self._place, "is_accumulating", False)
        ):
            self._watches_accumulation = False
            warn(
                f"is in mid-accumulation at step {step}, whose gradients no checkpoint holds. Count "
                "a step only if accelerator.sync_gradients"
            )

    def note_epoch_end(self) -> None:
        if isinstance(self._place, TrackedStream):
            self._place.note_epoch_end()
        else:
            _loop.note_epoch_end(self._place)
        self._watches_advance &= (
            self._place.handed_out == self._at_start
        )  # It may rest for a phase.


def loader_item(value: Any) -> Item | None:
    """The item for a loader or a stream with state, if `value` is one."""
    if is_loader(value):
        return LoopsLoaderItem(follow(value))
    if isinstance(value, IterableDataset) and has_state(value):
        return LoopsLoaderItem(TrackedStream(value))
    return None
