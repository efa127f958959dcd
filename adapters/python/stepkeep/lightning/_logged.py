"""What one process has logged with `self.log`."""

from collections.abc import Callable
from typing import Any

from torch import Tensor


class LoggedMetrics:
    """The last value of each metric, and the sums behind this epoch's training metrics.

    Lightning saves neither, though plateau schedulers and early stopping act on them.
    """

    def __init__(self, trainer: Any) -> None:
        self._connector = trainer._logger_connector
        self._results = trainer.fit_loop.epoch_loop._results
        self._seen: dict[str, Tensor] = {}
        self._restored_sums: dict[str, dict[str, Tensor]] = {}

    def state_dict(self) -> dict[str, Any]:
        sums = {
            key: result.metric_state
            for key, result in self._results.valid_items()
            if result.is_tensor and result.meta.on_epoch
        }
        return {"last": self._last(), "sums": self._restored_sums | sums}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._seen, self._restored_sums = dict(state["last"]), dict(state["sums"])
        self._connector._callback_metrics.update(self._seen)

    def update_from_restored_sums(
        self, update: Callable[..., None], key: str, value: Any, batch_size: int
    ) -> None:
        """Wraps the update of a training metric, whose sums exist only once it has been logged."""
        for name, total in self._restored_sums.pop(key, {}).items():
            setattr(self._results[key], name, total.to(value.device))
        update(key, value, batch_size)

    def end_epoch(self) -> None:
        self._restored_sums = {}

    def take_new(self) -> dict[str, Tensor]:
        """Returns the metrics logged since the last call. Lightning keeps old values too, but it
        gives every new one memory of its own."""
        seen, self._seen = self._seen, self._last()
        return {
            name: value
            for name, value in self._seen.items()
            if name not in seen or seen[name].data_ptr() != value.data_ptr()
        }

    def _last(self) -> dict[str, Tensor]:
        shown = self._connector._callback_metrics
        return {name: value for name, value in shown.items() if isinstance(value, Tensor)}
