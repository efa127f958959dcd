"""A learning-rate scheduler: its state dict, of which LibTorch saves only the counters."""

from typing import Any

from torch.optim.lr_scheduler import ReduceLROnPlateau

from ._errors import StateMismatchError
from ._objects import TreeItem


class SchedulerItem(TreeItem):
    def __init__(self, scheduler: Any) -> None:
        def put(saved: dict[str, Any]) -> None:
            if "_last_lr" not in saved:  # LibTorch's, whose rates only the optimizer's item has.
                saved["_last_lr"] = [group["lr"] for group in scheduler.optimizer.param_groups]
                saved = scheduler.state_dict() | saved
                if "_step_count" in saved:
                    saved["_step_count"] = saved["last_epoch"] + 1
            scheduler.load_state_dict(saved)

        super().__init__(scheduler.state_dict, put)
        is_plateau = isinstance(scheduler, ReduceLROnPlateau)
        self.contract = (
            {"mode": scheduler.mode} if is_plateau else {"type": type(scheduler).__name__}
        )

    def check_tree(self, tree: Any) -> None:
        if not isinstance(tree, dict):
            raise StateMismatchError(f"a scheduler is live, but a {type(tree).__name__} was saved")
