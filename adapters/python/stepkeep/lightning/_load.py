"""Makes a LightningModule from a checkpoint alone."""

import os
from typing import Any, TypeVar

from .. import Reader
from .._codec.arguments import Which
from ._package import module_for
from ._state import with_hyperparameters

Module = TypeVar("Module")


def load_from_checkpoint(
    kind: type[Module], path: str | os.PathLike[str], which: Which = "latest", **arguments: Any
) -> Module:
    """As `kind.load_from_checkpoint(file, **arguments)`, for a run or one of its checkpoints.
    Give it the hyperparameters that cannot be stored without pickle."""
    with Reader(path).open(which) as checkpoint:
        state, weights = with_hyperparameters(checkpoint.read("trainer")), checkpoint.read("model")
    if "state_dict" in state:  # A hook has dropped some, or put in others.
        kept = state["state_dict"].items()
        weights = {name: weights.get(name) if own is None else own for name, own in kept}
    load = module_for(kind, "core.saving")._load_state
    module: Module = load(kind, state | {"state_dict": weights}, **arguments)
    return module
