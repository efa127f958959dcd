"""The program's own schedule, to take the place of a saved one."""

import copy
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.optim.lr_scheduler import LambdaLR, LRScheduler, ReduceLROnPlateau

from .._binding.errors import StateMismatchError
from .options import RATES

_PLATEAU_COUNTERS = ("best", "num_bad_epochs", "cooldown_counter", "last_epoch")


class Schedule:
    """The schedulers of one optimizer, as they were when tracked. Most compute a rate from the one
    before, so the only way to a later step is to take each step."""

    def __init__(self, optimizer: Any) -> None:
        self._groups = getattr(optimizer, "param_groups", [])
        self._first_rates: list[dict[str, Any]] = []
        self._first_states: dict[Any, dict[str, Any]] = {}
        self._counts: dict[Any, int] = {}

    def add(self, scheduler: Any) -> None:
        self._first_states[scheduler] = _snapshot(scheduler.state_dict())
        self._first_rates = [
            {key: copy.deepcopy(group[key]) for key in RATES if key in group}
            for group in self._groups
        ]

    def check(self, scheduler: Any, saved: dict[str, Any]) -> None:
        first = _count(self._first_states[scheduler])
        if _count(saved) < first and not isinstance(scheduler, LambdaLR | ReduceLROnPlateau):
            raise StateMismatchError(
                f"keep_live cannot take the schedule back to step {_count(saved)}, as it was "
                f"tracked at step {first}; track it before it steps"
            )

    def replay_to(self, scheduler: Any, saved: dict[str, Any]) -> None:
        """Puts `scheduler` where the `saved` one was, with the rates that it has there."""
        if isinstance(scheduler, ReduceLROnPlateau):
            counters = {key: saved[key] for key in _PLATEAU_COUNTERS if key in saved}
            scheduler.load_state_dict(scheduler.state_dict() | counters)
            return
        self._counts[scheduler] = _count(saved)
        for group, rates in zip(self._groups, self._first_rates, strict=False):
            group.update(copy.deepcopy(rates))
        left = {each: self._rewind(each, count) for each, count in self._counts.items()}
        with warnings.catch_warnings(action="ignore"):  # That the optimizer has not stepped.
            for step in range(max(left.values())):
                for each in filter(lambda each: left[each] > step, left):
                    each.step()

    def _rewind(self, scheduler: Any, count: int) -> int:
        """Returns how many steps lead to `count`."""
        first = self._first_states[scheduler]
        scheduler.load_state_dict(_from_snapshot(first))
        if type(scheduler) is LambdaLR:  # Its rate depends on the count alone.
            scheduler.last_epoch, scheduler._step_count = count - 1, count
            return 1
        return count - _count(first)


class _Inner(NamedTuple):
    """A scheduler in another's state. A copy of it would hold a copy of the optimizer."""

    scheduler: LRScheduler
    state: Any


def _snapshot(value: Any) -> Any:
    if isinstance(value, LRScheduler):
        return _Inner(value, _snapshot(value.state_dict()))
    return _map_members(value, _snapshot)


def _from_snapshot(value: Any) -> Any:
    if isinstance(value, _Inner):
        value.scheduler.load_state_dict(_from_snapshot(value.state))
        return value.scheduler
    return _map_members(value, _from_snapshot)


def _map_members(value: Any, change: Callable[[Any], Any]) -> Any:
    if type(value) is dict:
        return {key: change(member) for key, member in value.items()}
    if type(value) is list:
        return [change(member) for member in value]
    return value.clone() if type(value) is torch.Tensor else value


def _count(state: dict[str, Any]) -> int:
    """A ChainedScheduler has none of its own."""
    if "last_epoch" not in state and state.get("_schedulers"):
        return _count(state["_schedulers"][0])
    return int(state.get("last_epoch", 0))
