"""What Lightning's own callbacks need in order to resume, beyond their state."""

from typing import Any

from ._names import names_for
from ._package import module_for


class StockCallbacks:
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._stock = module_for(trainer, "callbacks")

    def _all(self, name: str) -> list[Any]:
        return [
            each for each in self._trainer.callbacks if isinstance(each, getattr(self._stock, name))
        ]

    @property
    def have_stopped_early(self) -> bool:
        stoppers = self._all("EarlyStopping")
        if names_for(self._trainer).declares(".callbacks:EarlyStopping", "stopping_reason"):
            return any(each.stopping_reason.name != "NOT_STOPPED" for each in stoppers)
        return any(
            each.stopped_epoch > 0 or each.wait_count >= max(each.patience, 1) for each in stoppers
        )

    @property
    def replace_schedulers(self) -> bool:
        return bool(self._begun_averagers())

    def _begun_averagers(self) -> list[Any]:
        """The StochasticWeightAveraging callbacks that had begun to average."""
        return [each for each in self._all("StochasticWeightAveraging") if each._scheduler_state]

    def after_restore(self) -> None:
        for each in self._all("BaseFinetuning"):
            each._restarting = False  # The optimizer has its groups, with newer rates than these.

    def reenter_epoch(self) -> None:
        """Repeats `on_train_epoch_start` for callbacks that set up there what they do not save."""
        trainer = self._trainer
        for each in self._all("GradientAccumulationScheduler"):
            each.on_train_epoch_start(trainer)
        for each in self._begun_averagers():
            each.on_train_epoch_start(trainer, trainer.lightning_module)
