"""A learning-rate scheduler: its state dict, of which LibTorch saves only the counters."""

from typing import Any

from torch.optim.lr_scheduler import ReduceLROnPlateau

from .._binding.errors import StateMismatchError, UnsupportedError
from .._items.objects import TreeItem, require_dict
from .._items.state import Item
from .options import scheduler_options
from .schedules import Schedule


def scheduler_item(scheduler: Any, schedule: Schedule) -> Item:
    is_plateau = isinstance(scheduler, ReduceLROnPlateau)
    schedule.add(scheduler)

    def put(saved: dict[str, Any]) -> None:
        live = scheduler.state_dict()
        has_other_groups = "params" in item.kept and _groups(saved) != _groups(live)
        if "scheduler" in item.kept or has_other_groups:
            schedule.replay_to(scheduler, saved)
            return
        if "last_epoch" in saved and "_last_lr" in live.keys() - saved:
            rates = [group["lr"] for group in scheduler.optimizer.param_groups]
            saved = live | saved | {"_last_lr": rates}
            if "_step_count" in live:
                saved["_step_count"] = saved["last_epoch"] + 1
        scheduler.load_state_dict(saved)

    def vet(saved: Any) -> None:
        require_dict(saved)
        # LibTorch's other schedulers have no contract that would tell.
        if is_plateau and "best" not in saved:
            raise StateMismatchError(
                "a plateau scheduler is tracked, but another kind was saved; skip this item to "
                "start the schedule afresh"
            )
        if "scheduler" in item.kept:
            schedule.check(scheduler, saved)

    item = TreeItem(scheduler.state_dict, put, vet)
    item.contract = {"mode": scheduler.mode} if is_plateau else {"type": type(scheduler).__name__}
    item.options = {"scheduler": scheduler_options(scheduler.state_dict())}
    return item


def _groups(state: dict[str, Any]) -> int:
    return len(state.get("_last_lr", ()))


def other_scheduler_item(scheduler: Any, optimizer: Any) -> Item:
    """Nothing says how it counts, so it cannot be brought to a step."""

    def vet(_: Any) -> None:
        if "scheduler" in item.kept:
            raise UnsupportedError(
                f"keep_live cannot replay a {type(scheduler).__name__}, which is no LRScheduler. "
                "Leave the key out, and change its attributes after on_train_begin"
            )

    item = TreeItem(scheduler.state_dict, scheduler.load_state_dict, vet)
    item.options, item.optimizer_id = {"scheduler": None}, id(optimizer)
    return item
