"""Lets LightningCLI start again in a folder that has its `config.yaml`."""

import itertools
import sys
from collections.abc import Callable
from functools import cache, wraps
from pathlib import Path
from typing import Any


def allow_restarts(callback_type: type) -> None:
    """Patches the class SaveConfigCallback, which refuses before any hook of `callback_type` has
    run. A trainer without such a callback sees no change."""
    for package in ("lightning.pytorch", "pytorch_lightning"):
        if cli := sys.modules.get(f"{package}.cli"):
            _patch(cli.SaveConfigCallback, callback_type)


@cache
def _patch(saver_type: Any, callback_type: type) -> None:
    save: Callable[..., None] = saver_type.setup

    @wraps(save)
    def setup(saver: Any, trainer: Any, *args: Any, **kwargs: Any) -> None:
        uses_stepkeep = any(isinstance(each, callback_type) for each in trainer.callbacks)
        if not uses_stepkeep or saver.overwrite or saver.already_saved or not saver.save_to_log_dir:
            return save(saver, trainer, *args, **kwargs)
        config = Path(trainer.log_dir, saver.config_filename)
        earlier = config.read_bytes() if trainer.is_global_zero and config.is_file() else None
        saver.overwrite = True
        try:
            return save(saver, trainer, *args, **kwargs)
        finally:
            saver.overwrite = False
            if earlier is not None and earlier != config.read_bytes():
                names = (config.with_stem(f"{config.stem}.{n}") for n in itertools.count(1))
                next(name for name in names if not name.exists()).write_bytes(earlier)

    saver_type.setup = setup
