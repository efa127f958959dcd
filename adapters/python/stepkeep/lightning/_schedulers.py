"""The trainer's schedulers, which Lightning restores by position."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from .. import StateMismatchError
from .._codec.tree import Json
from .._run.make_item import optimizer_in
from .._torch.options import LINKED_ID, scheduler_options
from .._torch.schedules import Schedule
from ..loader._patching import swapped


class Schedulers:
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._schedules: dict[int, Schedule] = {}
        known = [each for each in self._live() if isinstance(each, LRScheduler)]
        for each in known:
            self._schedules.setdefault(id(each.optimizer), Schedule(each.optimizer)).add(each)
        options = [scheduler_options(each.state_dict()) for each in known]
        self.options: dict[str, Json] = {
            "scheduler": options[0] if len(options) == 1 else options or None
        }
        self._driven = {each.optimizer for each in known if not isinstance(each, ReduceLROnPlateau)}
        self.optimizer_id = next((id(each) for each in map(optimizer_in, self._driven)), None)

    @contextmanager
    def linking_optimizers(self) -> Iterator[None]:
        """Links the scheduled optimizers while they are being tracked. One item holds all their
        schedules, so `keep_live` keeps their rates together."""
        with ExitStack() as stack:
            for each in self._driven:
                stack.enter_context(swapped(optimizer_in(each), LINKED_ID, self.optimizer_id))
            yield

    def _live(self) -> list[Any]:
        return [config.scheduler for config in self._trainer.lr_scheduler_configs]

    def types(self) -> list[str]:
        return [type(each).__name__ for each in self._live()]

    def check(self, types: list[str]) -> None:
        """Refuses other schedulers than the saved `types`, as Lightning restores by position."""
        if types != self.types():
            raise StateMismatchError(
                f"the schedulers were saved as {types}, and are live as {self.types()}. To change "
                "them on purpose, set keep_live=scheduler"
            )

    def advance_to(self, states: list[Any]) -> list[Any]:
        """Puts the program's schedules at the saved steps. Returns the states for Lightning."""
        for scheduler, saved in zip(self._live(), states, strict=False):
            if isinstance(scheduler, LRScheduler):
                schedule = self._schedules[id(scheduler.optimizer)]
                schedule.check(scheduler, saved)
                schedule.replay_to(scheduler, saved)
        return [
            each.state_dict() if isinstance(each, LRScheduler) else saved
            for each, saved in zip(self._live(), states, strict=False)
        ]
