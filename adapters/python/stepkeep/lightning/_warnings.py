"""Warns, while there is time to act, of a run that will not leave what its user counts on."""

import warnings
from typing import Any


class RunWarnings:
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer

    def after_epoch(self) -> None:
        # After a search for the rate, Lightning 2.5.0 ends an epoch without any batch.
        if self._trainer.global_step == 0 and self._trainer.fit_loop.total_batch_idx >= 0:
            self._warn(
                "an epoch has ended at global_step 0, and nothing is saved until that moves. Step "
                "the optimizers that self.optimizers() returns, without use_pl_optimizer=False"
            )

    def after_idle_resume(self) -> None:
        self._warn(
            f"the run had finished at step {self._trainer.global_step}, so `fit` has only restored "
            "it. For a new run, give StepkeepCheckpoint another `dir`"
        )

    def _warn(self, message: str) -> None:
        if self._trainer.is_global_zero:
            warnings.warn(message, stacklevel=2)
