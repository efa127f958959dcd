"""The interface between a training loop and its plugins."""

from collections.abc import Mapping
from typing import Any, SupportsFloat

from .._binding.events import Event
from .._codec.results import Control, Start

Answer = Control | bool | None
"""A true one says "stop"."""


class Callback:
    """What a training loop tells its plugins. Every hook does nothing unless it is overridden."""

    def on_train_begin(self) -> Start | None:
        """Once, after everything is built and before the first batch is drawn."""

    def on_before_optimizer_step(self) -> None:
        """After the backward pass, before the optimizer changes anything."""

    def on_step_end(self, step: int) -> Answer:
        """After the optimizer and scheduler calls of `step`. A loop over micro-batches may report
        one step several times."""

    def on_evaluation(self, step: int, metrics: Mapping[str, SupportsFloat]) -> Answer:
        """With the metrics of the weights of `step`, before or after that step's end."""

    def on_epoch_end(self) -> Answer:
        """After an epoch's evaluation."""

    def poll(self) -> Answer:
        """Now and then in a long pause between two steps."""

    def on_train_end(self) -> None:
        """After the loop, whether it finished or was told to stop."""

    def on_failure(self) -> None:
        """In place of `on_train_end`, when the loop has raised."""

    # These three are for a callback in a CallbackList that has a Checkpointer.

    def checkpoint_state(self) -> Mapping[str, Any]:
        """The callback's own state, as keywords for `Checkpointer.track`. Asked once, when it is
        added. By default, a callback with `state_dict` is itself an item, named after its class."""
        return {type(self).__name__: self} if hasattr(self, "state_dict") else {}

    def on_restore(self, start: Start) -> None:
        """After a resume, a `restore` or a `rollback`, when all state is in place."""

    def on_commit(self, commit: Event) -> None:
        """When a checkpoint is on stable storage, which may be some steps after its own. As a
        listener, it may call nothing of the Checkpointer but `request_save`."""
