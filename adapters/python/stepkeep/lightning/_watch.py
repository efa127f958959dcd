"""Warns, while there is time to act, of a run that will not leave what its user counts on."""

import warnings
from typing import Any


class Watch:
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._groups = self._count_groups()

    def after_epoch(self) -> None:
        if self._trainer.global_step == 0:
            self._warn(
                "an epoch has ended at global_step 0, and nothing is saved until that moves. Step "
                "the optimizers that self.optimizers() returns, without use_pl_optimizer=False"
            )

    def after_save(self) -> None:
        if self._count_groups() != self._groups:
            self._warn(
                "an optimizer's parameter groups have changed during `fit`, so a resume from here "
                "will be refused. Give it all its groups in configure_optimizers, also frozen ones"
            )

    def after_idle_resume(self) -> None:
        self._warn(
            f"the run had finished at step {self._trainer.global_step}, so `fit` has only restored "
            "it. For a new run, give StepkeepCheckpoint another `dir`"
        )

    def _count_groups(self) -> list[int]:
        return [len(optimizer.param_groups) for optimizer in self._trainer.optimizers]

    def _warn(self, message: str) -> None:
        if self._trainer.is_global_zero:
            warnings.warn(message, stacklevel=2)
