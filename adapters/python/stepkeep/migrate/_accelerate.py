"""A folder of Accelerate's `save_state`."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from .. import per_rank
from .._old_files.pickles import read_pickle
from .._old_files.weights import read_weights
from ._items import Weights, as_optimizer
from ._old import OldCheckpoint, generators_in, others_in, updates_counted_by

# A second one of each kind ends in "_1".
_FILE = re.compile(r"(?:pytorch_)?(model|optimizer|scheduler|scaler|custom_checkpoint)(_\d+)?\.\w+")


def read_accelerate(folder: Path) -> OldCheckpoint:
    found = {
        match[1] + (match[2] or ""): path
        for path in folder.iterdir()
        if (match := _FILE.fullmatch(path.name))
    }
    ranks = [int(path.stem.rpartition("_")[2]) for path in folder.glob("random_states_*.pkl")]
    states = [f"random_states_{rank}.pkl" for rank in range(1 + max(ranks, default=0))]
    generators = [_generators(folder / name) for name in states]  # They are written last.
    read = [*states, *(path.name for path in found.values())]
    weights = found.pop("model", folder / "model.safetensors")
    items = {name: _item(name, path) for name, path in found.items() if name != "optimizer"}
    optimizer = read_pickle(found["optimizer"]).fields if "optimizer" in found else None
    if len(states) == 1 and (loader := folder / "dl_state_dict.bin").exists():
        items["loader"] = per_rank(read_pickle(loader).fields)
        read.append(loader.name)
    counted = updates_counted_by(optimizer)
    first = OldCheckpoint(
        folder,
        steps=() if counted is None else (counted,),
        is_step_a_guess=True,
        weights=lambda: read_weights(weights),
        optimizer=optimizer,
        scheduler=items.pop("scheduler", None),
        generators=generators[0],
        items=items,
        other_files=others_in(folder, *read),
    )
    return replace(first, other_ranks=[replace(first, generators=each) for each in generators[1:]])


def _item(name: str, path: Path) -> Any:
    if name.startswith("model"):
        return Weights(read_weights(path), path)
    state = read_pickle(path).fields
    return as_optimizer(state) if name.startswith("optimizer") else state


def _generators(path: Path) -> dict[str, Any]:
    return generators_in(
        read_pickle(path),
        python="random_state",
        numpy="numpy_random_seed",
        torch="torch_manual_seed",
        cuda="torch_cuda_manual_seed",
    )
