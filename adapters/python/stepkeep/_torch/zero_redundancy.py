"""torch's ZeroRedundancyOptimizer, which gives each rank the whole state of some parameters."""

from collections.abc import Callable, Mapping
from typing import Any

from .._binding.abi import Sharing
from .._binding.errors import UnsupportedError
from .._items.state import Item, Saved, State
from .optimizers import OptimizerItem


class ZeroRedundancyItem(OptimizerItem):
    """Saves the optimizer inside, which gets the options of the outer one only at each step."""

    def __init__(self, outer: Any, items: Mapping[str, Item]) -> None:
        if outer._overlap_with_ddp:
            raise UnsupportedError(
                "ZeroRedundancyOptimizer cannot be saved with overlap_with_ddp; turn that off"
            )
        _copy_options(outer, outer.optim)
        super().__init__(outer.optim, outer.optim, items)
        self._zero = outer
        self.optimizer_id, self.sharing = id(outer), Sharing.PARTITIONED

    def capture(self, state: State) -> None:
        _copy_options(self._zero, self._zero.optim)
        super().capture(state)

    def check(self, saved: Saved, targets: State) -> Callable[[], object]:
        load = super().check(saved, targets)

        def load_both() -> None:
            _copy_options(self._zero, self._zero.optim)
            load()
            _copy_options(self._zero.optim, self._zero)

        return load_both


def _copy_options(source: Any, target: Any) -> None:
    for given, group in zip(source.param_groups, target.param_groups, strict=True):
        group.update({key: option for key, option in given.items() if key != "params"})
