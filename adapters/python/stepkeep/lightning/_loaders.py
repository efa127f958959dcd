"""Where one process stands in its training data."""

import warnings
from typing import Any

from lightning.fabric.utilities.data import _set_sampler_epoch, sized_len
from lightning.fabric.utilities.types import _Stateful

from .._trainers import end_pass, warn_of_loader


class Loaders:
    """The states of the training loaders, which Lightning builds only after the restore."""

    def __init__(self, trainer: Any) -> None:
        self._loop = trainer.fit_loop
        self._validation = trainer.fit_loop.epoch_loop.val_loop
        self._before_prefetch: list[Any] | None = None
        self._saved: dict[str, Any] = {}
        self._had_validated = False

    def state_dict(self) -> dict[str, Any]:
        if self._loop._data_fetcher is None:
            return {}
        return {
            "states": self._before_prefetch or self._loop._combined_loader._state_dicts(),
            "built_in_epoch": self._loop._last_train_dl_reload_epoch,
            "has_validated": self._had_validated or self._validation._data_fetcher is not None,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._saved = state

    def _saved_objects(self) -> list[Any]:
        """For `stepkeep rehearse`."""
        training, validation = self._loop._combined_loader, self._validation._combined_loader
        stateful = [each for each in training.flattened if isinstance(each, _Stateful)]
        return [*stateful, *(validation.flattened if validation else ())]

    def before_batch(self) -> None:
        """Lightning stays one batch ahead of a loader that has no length."""
        is_ahead = bool(getattr(self._loop._data_fetcher, "batches", None))
        self._before_prefetch = self._loop._combined_loader._state_dicts() if is_ahead else None

    def end_epoch(self) -> None:
        self._before_prefetch = None
        combined, fetcher = self._loop._combined_loader, self._loop._data_fetcher
        for loader, batches in zip(combined.flattened, combined._iterator.iterators, strict=True):
            if isinstance(loader, _Stateful):
                end_pass(loader, batches, is_used_up=sized_len(loader) == fetcher.fetched)

    def resume(self, in_mid_epoch: bool) -> None:
        """Draws random numbers, so the generators must be put back afterwards."""
        saved, self._saved = self._saved, {}
        if saved:
            if in_mid_epoch and not saved["states"] and self._loop._combined_loader._state_dicts():
                warnings.warn(
                    "the training loader had no state when it was saved, so the rest of this epoch "
                    "comes from the loader's start",
                    stacklevel=2,
                )
            self._loop._combined_loader._load_state_dicts(saved["states"])
            self._loop._last_train_dl_reload_epoch = saved["built_in_epoch"]
            self._had_validated = saved["has_validated"]
            if self._had_validated:
                self._start_validation_workers()
        self.warn_if_inexact(in_mid_epoch)
        if in_mid_epoch:
            for loader in self._loop._combined_loader.flattened:
                _set_sampler_epoch(loader, self._loop.epoch_progress.current.processed)
            iter(self._loop._data_fetcher)

    def warn_if_inexact(self, in_mid_epoch: bool) -> None:
        for loader in self._loop._combined_loader.flattened:
            if isinstance(loader, _Stateful):
                continue
            if getattr(loader, "generator", None) is not None:
                warn_of_loader("the training loader has a generator that is not saved")
            elif in_mid_epoch:
                warn_of_loader("the training loader cannot resume in mid-epoch")

    def _start_validation_workers(self) -> None:
        """Persistent workers draw a seed when they start, and the unbroken run's have started."""
        trainer = self._loop.trainer
        trainer.validating = True
        self._validation.setup_data()
        trainer.training = True
        if self._validation._combined_loader is not None:
            for loader in self._validation._combined_loader.flattened:
                if getattr(loader, "persistent_workers", False):
                    next(iter(loader), None)
