"""What a LightningModule is besides its tensors, and which of those its hooks want saved."""

from typing import Any

from torch.nn.utils import prune

from .._binding.abi import Role
from .._items.state import Saved
from .._torch.modules import ModuleItem


class TrainingFlags:
    """Which parameters are frozen and which modules train, where that has changed during `fit`.
    Hooks at an epoch's start set them, and a resume does not call those again."""

    def __init__(self, module: Any) -> None:
        self._module = module
        self._at_start = self._all()

    def _holders(self) -> dict[str, dict[str, Any]]:
        parameters = {
            name.removesuffix("_orig"): each for name, each in self._module.named_parameters()
        }
        return {"requires_grad": parameters, "training": dict(self._module.named_modules())}

    def _all(self) -> dict[str, dict[str, bool]]:
        return {
            flag: {name: getattr(each, flag) for name, each in holders.items()}
            for flag, holders in self._holders().items()
        }

    def changes(self) -> dict[str, dict[str, bool]]:
        return {
            flag: {name: on for name, on in now.items() if self._at_start[flag].get(name) != on}
            for flag, now in self._all().items()
        }

    def apply(self, changes: dict[str, dict[str, bool]]) -> None:
        for flag, holders in self._holders().items():
            for name in changes.get(flag, {}).keys() & holders.keys():
                setattr(holders[name], flag, changes[flag][name])


def pruned_names(module: Any) -> list[str]:
    """The weights that torch's pruning has replaced by a parameter and a mask."""
    buffers = dict(module.named_buffers())
    names = (
        name.removesuffix("_orig")
        for name, _ in module.named_parameters()
        if name.endswith("_orig")
    )
    return [name for name in names if f"{name}_mask" in buffers]


def prepare_for_pruning(module: Any, names: list[str]) -> None:
    """Gives each named weight a mask of ones for the restore to fill, which changes no result."""
    parameters = dict(module.named_parameters())
    for name in filter(parameters.__contains__, names):
        owner, _, own = name.rpartition(".")
        prune.identity(module.get_submodule(owner), own)  # type: ignore[no-untyped-call]


class Weights(ModuleItem):
    """The weights that `on_save_checkpoint` does not drop. Track them after the TrainerState."""

    def __init__(self, module: Any, dropped: set[str]) -> None:
        super().__init__(module)
        self._dropped = dropped

    def role_of(self, name: str, role: Role, saved: Saved | None) -> Role | None:
        is_left_out = name in self._dropped and (saved is None or name not in saved.specs)
        return None if is_left_out else role
