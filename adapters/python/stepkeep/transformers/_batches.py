"""Where one process stands in its training data."""

import warnings
import zlib
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from accelerate import skip_first_batches  # type: ignore[import-untyped]
from torch.utils.data import IterableDataset
from transformers.trainer_utils import has_length

from .. import StateMismatchError
from .._trainers import end_pass, warn_of_loader
from . import _generators

# Accelerate collates one batch ahead. The generators as they were before the last two draws thus
# give back both the last batch that was used and the one that is waiting.
_MARKS = 2


class Batches:
    """Counts an epoch's batches, and finds the place again.

    The Trainer's own way gives other batches if a sampler or collator draws random numbers.
    """

    def __init__(self, trainer: Any) -> None:
        self.loader: Any = None
        self.epoch = 0
        self.used = 0
        self._trainer = trainer
        self._batches: Iterator[Any] | None = None
        self._start: _generators.States | None = None
        self._marks: deque[_generators.States] = deque(maxlen=_MARKS)
        self._last: list[tuple[torch.Tensor, int]] = []  # With versions, as the loop got them.
        self._checksums: list[int | None] | None = None
        self._needs_workers = False
        self._evaluated_sets: list[str] = []
        self._saved: dict[str, Any] = {}

    @property
    def _is_stateful(self) -> bool:
        # Accelerate's loaders all have the method, whether or not it works.
        has_state = hasattr(self.loader, "state_dict")
        return has_state and getattr(self.loader, "use_stateful_dataloader", True)

    def state_dict(self) -> dict[str, Any]:
        return {
            "layout": self._layout(),
            "epoch": self.epoch,
            "used": self.used,
            "loader": self.loader.state_dict() if self._is_stateful else None,
            "start": self._start,
            "marks": list(self._marks),
            "checksums": [
                _checksum(tensor) if tensor._version == version else None
                for tensor, version in self._last
            ],
            "evaluated_sets": list(getattr(self._trainer, "_eval_dataloaders", ())),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._saved = state

    def _saved_objects(self) -> list[Any]:
        """For `stepkeep rehearse`."""
        return [self.loader]

    def resume(self, step: int, steps_per_epoch: int) -> None:
        saved, self._saved = self._saved, {}
        if not saved:  # A fresh start, or another count of ranks.
            self.epoch = step // steps_per_epoch
            return
        self.epoch = saved["epoch"]
        self.used = 0 if self._trainer.args.ignore_data_skip else saved["used"]
        self._start, self._evaluated_sets = saved["start"], saved["evaluated_sets"]
        is_placed = self.used == saved["used"]
        if saved["layout"] == self._layout():
            self._checksums = saved["checksums"]
            self._marks.extend(saved["marks"])
        else:
            self._count_again(saved["layout"], step, steps_per_epoch)
        self._needs_workers = self.epoch > 0
        if self._is_stateful and saved["loader"] is not None and is_placed:
            self.loader.load_state_dict(saved["loader"])

    def _layout(self) -> dict[str, Any]:
        """What must be equal for counts of epochs and batches to mean the same step."""
        return {
            "batches": len(self.loader) if has_length(self.loader) else None,
            "batch_size": self._trainer._train_batch_size,
            "accumulation": self._trainer.args.gradient_accumulation_steps,
            "has_state": self._is_stateful,
        }

    def _count_again(self, layout: dict[str, Any], step: int, steps_per_epoch: int) -> None:
        """Finds where the step falls now, as the Trainer does, so that the run ends at its last."""
        args = self._trainer.args
        change = f"the training loader was saved with {layout}, and now has {self._layout()}"
        if self._is_stateful and self.used:
            raise StateMismatchError(
                f"{change}, so it cannot go on in mid-epoch. Set ignore_data_skip to start the "
                "epoch afresh"
            )
        steps = self.used // layout["accumulation"]
        if has_length(self.loader):
            self.epoch, steps = divmod(step, steps_per_epoch)
        can_skip = not self._is_stateful and not args.ignore_data_skip
        self.used = steps * args.gradient_accumulation_steps if can_skip else 0
        self._start = self._start or _generators.get_states()
        warnings.warn(
            f"{change}. Step {step} goes on after {self.used} batches of epoch {self.epoch}",
            stacklevel=2,
        )

    def warn_if_inexact(self) -> None:
        if not self._is_stateful and getattr(self.loader, "generator", None) is not None:
            warn_of_loader("the training loader has a generator that is not saved")

    def begin_epoch(self, epoch: int) -> int:
        """Returns the count of its batches that an earlier process has used."""
        self.epoch = epoch
        with _generators.preserved():
            self._start_persistent_workers()
            if self.used:
                self._catch_up()
        if not self.used:
            self._start = _generators.get_states()
        return self.used

    def draw_from(self, fresh: Iterator[Any]) -> Iterator[Any]:
        """Goes on with the epoch. `fresh` has its batches, unless it was resumed."""
        self._batches = batches = fresh if self._batches is None else self._batches
        while True:
            mark = _generators.get_states()
            try:
                batch = next(batches)
            except StopIteration:
                return
            self.used += 1
            self._marks.append(mark)
            self._last = [(tensor, tensor._version) for tensor in _tensors(batch)]
            yield batch

    def is_used_up(self) -> bool:
        return bool(has_length(self.loader)) and len(self.loader) == self.used

    def end_epoch(self) -> None:
        if self._is_stateful and self._batches is not None:
            end_pass(self.loader, self._batches, self.is_used_up())
        self.epoch, self.used = self.epoch + 1, 0
        self._batches, self._start, self._last = None, None, []
        self._marks.clear()

    def _start_persistent_workers(self) -> None:
        """They draw a seed when they start, and the unbroken run's have started."""
        loaders = [
            self._trainer.get_eval_dataloader(None if name == "eval" else name)
            for name in self._evaluated_sets
        ]
        self._evaluated_sets = []
        if self._needs_workers and not self.used and not self._is_stateful:
            self._needs_workers = False
            loaders.append(self.loader)
        for loader in loaders:
            if getattr(loader, "persistent_workers", False):
                iter(getattr(loader, "base_dataloader", loader))

    def _catch_up(self) -> None:
        loader = self.loader
        self._set_epoch(loader)
        self._needs_workers = True
        if self._is_stateful:
            self._batches = iter(loader)
            return
        # Skipping by index is quick, but leaves the workers' generators behind.
        is_indexed = hasattr(loader, "dataset") and not isinstance(loader.dataset, IterableDataset)
        skip = self.used - _MARKS - 1
        if not (is_indexed and skip > 0 and self._repeats(skip)) and not self._repeats(skip=0):
            warn_of_loader("the training loader did not repeat the start of its epoch")

    def _set_epoch(self, loader: Any) -> None:
        for part in loader, getattr(getattr(loader, "batch_sampler", None), "batch_sampler", None):
            if part is not None and hasattr(part, "set_epoch"):
                part.set_epoch(self.epoch)

    def _repeats(self, skip: int) -> bool:
        """Loads the used batches after `skip` again. Whether the last is as it was, on all ranks."""
        assert self._start is not None
        _generators.set_states(self._start)
        loader = skip_first_batches(self.loader, skip) if skip else self.loader
        self._set_epoch(loader)  # One that skips would take its sampler back to epoch 0.
        self._batches = iter(loader)
        batch = None
        for left in range(self.used - skip, 0, -1):
            if left <= len(self._marks):
                _generators.set_states(self._marks[-left])
            batch = next(self._batches, None)
        if self._checksums is None:
            return True  # The batches are others by design.
        found = [_checksum(tensor) for tensor in _tensors(batch)]
        differs = len(found) != len(self._checksums) or any(
            saved not in (None, now) for saved, now in zip(self._checksums, found, strict=True)
        )
        accelerator = self._trainer.accelerator
        return not accelerator.reduce(torch.tensor(int(differs), device=accelerator.device), "sum")


def _tensors(batch: object) -> Iterator[torch.Tensor]:
    if isinstance(batch, torch.Tensor):
        if batch.layout == torch.strided and not batch.is_nested and not batch.is_inference():
            yield batch
    elif isinstance(batch, Mapping | list | tuple):
        for part in batch.values() if isinstance(batch, Mapping) else batch:
            yield from _tensors(part)


def _checksum(tensor: torch.Tensor) -> int:
    flat = tensor.detach().cpu().flatten().clone(memory_format=torch.contiguous_format)
    return zlib.crc32(flat.view(torch.uint8).numpy().data)
