"""A dictionary of state dicts, as most scripts give to `torch.save`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from .. import InvalidUseError
from .._old_files.files import Record
from .._old_files.lightning_files import VERSION
from .._old_files.pickles import read_pickle
from ._lightning import read_lightning
from ._old import OldCheckpoint, updates_counted_by

Keys = Mapping[str, str]
"""The user's word on which key holds what, such as {"model": "generator"}."""

_ENDINGS = ("", "_state_dict", "_state")
USUAL_KEYS = {
    "model": [
        "state_dict",
        "weights",
        *(stem + end for stem in ("model", "net", "module") for end in _ENDINGS),
    ],
    "optimizer": [stem + end for stem in ("optimizer", "optim", "opt") for end in _ENDINGS],
    "scheduler": [
        stem + end for stem in ("scheduler", "lr_scheduler", "sched") for end in _ENDINGS
    ],
    "scaler": [stem + end for stem in ("scaler", "grad_scaler", "amp_scaler") for end in _ENDINGS],
    "step": ["step", "steps", "global_step", "iter", "iter_num", "iteration"],
    "epoch": ["epoch"],
    "python": ["python_rng", "python_rng_state", "random_state", "random_rng_state"],
    "numpy": ["numpy_rng", "numpy_rng_state", "np_rng_state"],
    "torch": ["rng_state", "torch_rng", "torch_rng_state", "cpu_rng_state"],
    "cuda": ["cuda_rng", "cuda_rng_state", "cuda_rng_states"],
}


def read_file(path: Path, keys: Keys) -> OldCheckpoint:
    record = read_pickle(path)
    if VERSION in record.fields:
        return read_lightning(record)
    if record.fields and all(isinstance(each, torch.Tensor) for each in record.fields.values()):
        record = Record(path, {"model": record.fields})
    return from_dictionary(record, keys)


def from_dictionary(record: Record, keys: Keys) -> OldCheckpoint:
    def take(role: str, kind: type = object) -> Any:
        taken = set(keys.values())
        usual = [key for key in USUAL_KEYS[role] if key not in taken]
        found = [key for key in ([keys[role]] if role in keys else usual) if key in record.fields]
        if len(found) == 1 or not (found or role in keys or role == "model"):
            return record.get(found[0], kind) if found else None
        listed = ", ".join(map(str, found or record.fields))
        raise InvalidUseError(
            f"{record.path} does not show which key holds the {role}. It has {listed}. "
            f"Name one with --key {role}=KEY"
        )

    weights, optimizer, scaler = take("model", dict), take("optimizer", dict), take("scaler", dict)
    step, epoch, counted = take("step"), take("epoch"), updates_counted_by(optimizer)
    # A loop that counts from 0 saves the index of its last step.
    step = counted if step is None or counted == int(step) + 1 else int(step)
    generators = {kind: take(kind) for kind in ("python", "numpy", "torch", "cuda")}
    for key in ("rng", "rng_state", "rng_states"):
        if isinstance(rng := record.fields.get(key), dict):
            by_kind = Record(record.path, record.get(key))
            generators = {kind: by_kind.get(kind) for kind in generators}
            generators["torch"] = rng.get("torch", rng.get("cpu"))
    return OldCheckpoint(
        record.path,
        steps=() if step is None else (step,),
        is_step_a_guess=True,
        epoch_fields={keys.get("epoch", "epoch"): epoch},
        weights=lambda: weights,
        optimizer=optimizer,
        scheduler=take("scheduler", dict),
        generators={kind: state for kind, state in generators.items() if state is not None},
        items={"scaler": scaler} if scaler is not None else {},
        records=[record],
    )
