"""Makes a LightningModule from a checkpoint alone."""

import os
from typing import Any, TypeVar

from .. import Reader
from .._codec.arguments import Which
from ._names import names_for
from ._package import module_for
from ._state import with_hyperparameters

Module = TypeVar("Module")


def load_from_checkpoint(
    kind: type[Module], path: str | os.PathLike[str], which: Which = "latest", **arguments: Any
) -> Module:
    """Builds a `LightningModule` from a checkpoint's hyperparameters and weights.

    It takes the place of `LightningModule.load_from_checkpoint`, and needs no Trainer.

    ```python
    model = stepkeep.lightning.load_from_checkpoint(Classifier, "runs/a", "best")
    ```

    Args:
        kind: The module's class.
        path: A run folder, one checkpoint, or an `s3://` address.
        which: `"latest"`, `"best"`, a step or a tag.
        **arguments: Arguments for the constructor, which replace the saved hyperparameters.
            Hyperparameters that need pickle are not saved, so pass those here.

    Returns:
        The new module, with the checkpoint's weights.

    Raises:
        NotFoundError: There is no such checkpoint, or `StepkeepCheckpoint` did not write it.
        Error: The checkpoint is damaged, as with `ChecksumMismatchError`.
    """
    names_for(kind).check_holder(".core.saving")
    with Reader(path).open(which) as checkpoint:
        state, weights = with_hyperparameters(checkpoint.read("trainer")), checkpoint.read("model")
    if "state_dict" in state:  # A hook has dropped some, or put in others.
        kept = state["state_dict"].items()
        weights = {name: weights.get(name) if own is None else own for name, own in kept}
    load = module_for(kind, "core.saving")._load_state
    module: Module = load(kind, state | {"state_dict": weights}, **arguments)
    return module
