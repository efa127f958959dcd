"""The callbacks that search for a learning rate or a batch size."""

from contextlib import ExitStack
from typing import Any

from .. import InvalidUseError
from ..loader._patching import swapped
from ._package import module_for


def finders_of(trainer: Any) -> list[Any]:
    stock = module_for(trainer, "callbacks")
    kinds = stock.BatchSizeFinder, stock.LearningRateFinder
    return [each for each in trainer.callbacks if isinstance(each, kinds)]


def run_finders_now(trainer: Any, cleanup: ExitStack) -> None:
    """Runs each finder's search before the run begins, because a search trains and then rewinds.
    As with Lightning's own checkpoints, a resumed run searches again, and the saved rate holds."""
    stock = module_for(trainer, "callbacks")
    for finder in finders_of(trainer):
        for hook in filter(lambda name: name.startswith("on_train_"), vars(stock.Callback)):
            if getattr(type(finder), hook) is not getattr(stock.Callback, hook):
                raise InvalidUseError(
                    f"{type(finder).__name__} has `{hook}`, and a search in mid-run would rewind "
                    "the steps that stepkeep counts. Search in `on_fit_start` alone"
                )
        finder.on_fit_start(trainer, trainer.lightning_module)
        cleanup.enter_context(swapped(finder, "on_fit_start", lambda *_: None))
