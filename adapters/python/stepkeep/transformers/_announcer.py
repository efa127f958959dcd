"""Tells the Trainer's callbacks and loggers of saves, and has it push them."""

from typing import Any

from transformers.integrations.integration_utils import INTEGRATION_TO_CALLBACK

from .. import Checkpointer, Event
from .._trainers import StepReporter
from ..loader._patching import swapped

_LOGGERS = tuple(INTEGRATION_TO_CALLBACK.values())


class Announcer:
    def __init__(self, trainer: Any, checkpoints: Checkpointer, reporter: StepReporter) -> None:
        self._trainer, self._checkpoints, self._reporter = trainer, checkpoints, reporter
        self._events: list[Event] = []
        checkpoints.add_listener(self._events.append)

    def announce(self) -> None:
        handler = self._trainer.callback_handler
        # The stock integrations would look for a folder of the Trainer's, which is never written.
        listening = [
            each
            for each in handler.callbacks
            if not each.on_save.__module__.startswith("transformers.")
        ]
        pushes = self._trainer.args.push_to_hub and self._trainer.args.hub_strategy != "end"
        if (listening or pushes) and any(event.kind == "started" for event in self._events):
            self._checkpoints.wait()  # `on_save` means that the present step is on the disk.
        events, self._events[:] = list(self._events), []
        for event in (each for each in events if each.kind == "committed"):
            # Not through `Trainer.log`, whose history is state, and would differ after a resume.
            loggers = [each for each in handler.callbacks if isinstance(each, _LOGGERS)]
            self._call(loggers, "on_log", logs=self._reporter.log_values_of(event))
            if pushes:
                self._trainer._push_from_checkpoint(str(event.path))
            self._call(listening, "on_save")

    def _call(self, callbacks: list[Any], hook: str, **arguments: Any) -> None:
        trainer = self._trainer
        with swapped(trainer.callback_handler, "callbacks", callbacks):
            trainer.control = trainer.callback_handler.call_event(
                hook, trainer.args, trainer.state, trainer.control, **arguments
            )
