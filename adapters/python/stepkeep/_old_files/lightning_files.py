"""Brings the dictionary of a Lightning `.ckpt` into the form that today's Lightning resumes."""

from importlib import import_module
from importlib.util import find_spec
from typing import Any

from .. import UnsupportedError
from .objects import as_json, as_state_dict, without_code
from .stand_ins import has_stand_ins

VERSION = "pytorch-lightning_version"
HYPERPARAMETERS = {"hyper_parameters", "datamodule_hyper_parameters"}
_TRAINING_STATE = {"state_dict", "optimizer_states", "lr_schedulers", "callbacks", "loops"}


def upgrade(checkpoint: dict[str, Any]) -> None:
    """Upgrades `checkpoint` in place. Outside the training state, stand-ins become plain data."""
    for key in checkpoint.keys() & HYPERPARAMETERS:
        values = as_state_dict(checkpoint[key])
        checkpoint[key] = {name: _as_data(each) for name, each in values.items()}
    without_code(checkpoint)
    for key in checkpoint.keys() - _TRAINING_STATE:  # Such as what `on_save_checkpoint` adds.
        checkpoint[key] = _as_data(checkpoint[key])
    version = str(checkpoint.get(VERSION))
    if not version.startswith(("0.", "1.")):
        return
    _lightnings_migration(version).migrate_checkpoint(checkpoint)
    if tuple(map(int, version.split(".")[:2])) < (1, 6):
        # Lightning's upgrade sets only `completed`, and its loop, which reads `processed`, would
        # train all epochs again.
        counts = dict.fromkeys(("ready", "started", "processed", "completed"), checkpoint["epoch"])
        progress = {"total": counts, "current": dict(counts)}
        checkpoint["loops"]["fit_loop"]["epoch_progress"] = progress


def _as_data(value: Any) -> Any:
    return as_json(value, keep_tensors=True) if has_stand_ins(value) else value


def _lightnings_migration(version: str) -> Any:
    for package in ("lightning.pytorch", "pytorch_lightning"):
        if find_spec(package.partition(".")[0]):
            return import_module(f"{package}.utilities.migration")
    raise UnsupportedError(
        f"only Lightning can upgrade a file of its version {version}; install it"
    )
