"""Lightning's answer to Slurm's warning signal, with a stepkeep checkpoint in place of its own."""

from collections.abc import Callable
from functools import partial
from types import FrameType
from typing import Any

from .. import Checkpointer
from .._trainers import do_nothing
from ..loader._patching import wrapped


class Requeue:
    """Delays Lightning's handler until stepkeep has saved. The handler would pickle the trainer at
    any point of an update."""

    def __init__(self, trainer: Any, checkpoints: Checkpointer) -> None:
        self._trainer = trainer
        self._checkpoints = checkpoints
        self._requeue: Callable[[], None] | None = None
        self._step = 0

    def on_signal(self, handler: Callable[..., None], number: int, _: FrameType | None) -> None:
        self._requeue, self._step = partial(handler, number, None), self._trainer.global_step
        self._checkpoints.request_save()

    def on_commit(self, step: int) -> None:
        if self._requeue is not None and step >= self._step:
            requeue, self._requeue = self._requeue, None
            with wrapped(self._trainer, "save_checkpoint", do_nothing):
                requeue()
