"""A learning-rate scheduler: its state dict, of which LibTorch saves only the counters."""

from typing import Any

from torch.optim.lr_scheduler import ReduceLROnPlateau

from ._objects import TreeItem, require_dict
from ._state import Item


def scheduler_item(scheduler: Any) -> Item:
    def put(saved: dict[str, Any]) -> None:
        live = scheduler.state_dict()
        if "last_epoch" in saved and "_last_lr" in live.keys() - saved:
            rates = [group["lr"] for group in scheduler.optimizer.param_groups]
            saved = live | saved | {"_last_lr": rates}
            if "_step_count" in live:
                saved["_step_count"] = saved["last_epoch"] + 1
        scheduler.load_state_dict(saved)

    item = TreeItem(scheduler.state_dict, put, require_dict)
    is_plateau = isinstance(scheduler, ReduceLROnPlateau)
    item.contract = {"mode": scheduler.mode} if is_plateau else {"type": type(scheduler).__name__}
    return item
