"""Loads a `.ckpt` of Lightning's own, through the one loader of old files."""

from collections.abc import Callable
from functools import partial
from typing import Any

from .._old_files.lightning_files import upgrade
from .._old_files.pickles import in_place_of_torch_load


def load_stock(trainer: Any, load_file: Callable[..., Any], path: str, **options: Any) -> Any:
    """Calls the strategy's `load_file`, which runs pickled code only with `weights_only=False`."""
    if options.get("weights_only") is False:
        return load_file(path, **options)
    with in_place_of_torch_load(prepare=partial(_prepare, trainer)):
        return load_file(path, **options)


def _prepare(trainer: Any, checkpoint: Any) -> None:
    upgrade(checkpoint)
    match_callbacks(trainer, checkpoint)


def match_callbacks(trainer: Any, checkpoint: dict[str, Any]) -> None:
    """Moves each callback's state to its `state_key`. Lightning before 1.5 stored it under the
    callback's class, which is read as the class's name."""
    states = checkpoint.get("callbacks") or {}
    for callback in trainer.callbacks:
        if callback.state_key not in states and type(callback).__name__ in states:
            states[callback.state_key] = states.pop(type(callback).__name__)
