"""The interface between a training loop and its plugins."""

from collections.abc import Mapping
from typing import Any, SupportsFloat

from .._binding.events import Event
from .._codec.results import Control, Start

Answer = Control | bool | None
"""A true one says "stop"."""


class Callback:
    """The base class for code that a training loop calls at fixed points.

    Override the hooks that you need; the others do nothing. Put your callbacks and the
    `Checkpointer` into a `CallbackList`, and call the hooks on that list. To stop training, return
    a true value from `on_step_end`, `on_evaluation`, `on_epoch_end` or `poll`.

    ```python
    class TokenCount(stepkeep.Callback):
        def __init__(self):
            self.counts = {"tokens": 0}

        def checkpoint_state(self):
            return {"tokens": self.counts}  # Saved and restored with the model.

        def on_step_end(self, step):
            self.counts["tokens"] += 4096
            return self.counts["tokens"] >= 10**9
    ```

    `checkpoint_state`, `on_restore` and `on_commit` take effect only in a list that has a
    Checkpointer.
    """

    def on_train_begin(self) -> Start | None:
        """Called once, after everything is built and before the first batch is drawn.

        Returns:
            `None`, unless this callback resumes the run itself, as a Checkpointer does.
        """

    def on_before_optimizer_step(self) -> None:
        """Called after the backward pass, before the optimizer changes anything."""

    def on_step_end(self, step: int) -> Answer:
        """Called after the optimizer's and the scheduler's `step`.

        Args:
            step: The count of completed optimizer updates. A loop over micro-batches may report
                the same number several times.

        Returns:
            A true value to stop training.
        """

    def on_evaluation(self, step: int, metrics: Mapping[str, SupportsFloat]) -> Answer:
        """Called with the results of an evaluation, before or after that step's `on_step_end`.

        Args:
            step: The step whose weights were evaluated.
            metrics: The results by name.

        Returns:
            A true value to stop training.
        """

    def on_epoch_end(self) -> Answer:
        """Called at the end of an epoch, after its evaluation.

        Returns:
            A true value to stop training.
        """

    def poll(self) -> Answer:
        """Called now and then during a long pause between two steps, such as an evaluation.

        Returns:
            A true value to stop training.
        """

    def on_train_end(self) -> None:
        """Called after the loop, whether it finished or was told to stop."""

    def on_failure(self) -> None:
        """Called in place of `on_train_end` when the loop has raised an exception."""

    # These three are for a callback in a CallbackList that has a Checkpointer.

    def checkpoint_state(self) -> Mapping[str, Any]:
        """Names the callback's own state, so that it is saved and restored with the rest.

        It is called once, when the callback is added to a list. So return objects that you go on
        changing in place, such as a dict. A callback with `state_dict` and `load_state_dict` need
        not override this: it is saved under the name of its class.

        Returns:
            Keyword arguments for `Checkpointer.track`.
        """
        return {type(self).__name__: self} if hasattr(self, "state_dict") else {}

    def on_restore(self, start: Start) -> None:
        """Called after a resume, a `restore` or a `rollback`, once all state is loaded.

        Args:
            start: Where the run now stands.
        """

    def on_commit(self, commit: Event) -> None:
        """Called when a checkpoint is on stable storage, which may be some steps after its save.

        It runs inside a call to the Checkpointer, and may call none of its methods but
        `request_save`.

        Args:
            commit: The `committed` event, with the checkpoint's step and path.
        """
