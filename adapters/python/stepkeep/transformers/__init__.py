"""A Hugging Face Trainer that saves through stepkeep, and resumes by itself."""

import hashlib
import math
import os
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, Unpack

import torch
from torch.utils.data import DataLoader, TensorDataset
from transformers import Trainer
from transformers.trainer_utils import TrainOutput

from .. import Checkpointer, InvalidUseError, Settings
from .._trainers import group_of
from ..loader._patching import wrapped
from ._arguments import refuse_conflicts, settings_for
from ._run import Run, Stop

__all__ = ["StepkeepTrainer"]


class StepkeepTrainer(Trainer):
    """Stands in for `Trainer`. As a mixin it goes first: `class T(StepkeepTrainer, SFTTrainer)`."""

    stopped = False
    """Whether the last `train` returned because of `signals` or `stop_after_seconds`."""

    # Prefixed, as any subclass of Trainer shares this namespace.
    _stepkeep_arguments: tuple[Any, Any, Any, Settings] = (None, None, None, {})
    _stepkeep: Run | None = None

    def configure_checkpoints(
        self,
        dir: str | os.PathLike[str] | None = None,
        *,
        contract: Any = None,
        metadata: Any = None,
        **settings: Unpack[Settings],
    ) -> None:
        """Takes the arguments of `stepkeep.Checkpointer`, for every later `train`.

        What is left out follows the TrainingArguments, and `dir` is their `output_dir`.
        """
        self._stepkeep_arguments = dir, contract, metadata, settings

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> TrainOutput:
        if resume_from_checkpoint:
            raise InvalidUseError(
                "StepkeepTrainer resumes by itself, so leave out resume_from_checkpoint. To choose "
                "from where, give `resume` or `init_from` to configure_checkpoints"
            )
        refuse_conflicts(self)
        return super().train(None, *args, **kwargs)

    def _inner_training_loop(self, *args: Any, **kwargs: Any) -> TrainOutput:
        dir, contract, metadata, given = self._stepkeep_arguments
        dir = self._get_output_dir(None) if dir is None else dir
        if (trial := kwargs.get("trial")) is not None:
            dir = _folder_of_trial(self, trial, dir)
        settings = settings_for(self, given)
        with ExitStack() as cleanup:
            group = group_of(self.args.world_size)
            checkpoints = Checkpointer(
                dir, contract=contract, metadata=metadata, group=group, **settings
            )
            cleanup.enter_context(checkpoints)
            cleanup.callback(setattr, self, "_stepkeep", None)
            self.stopped = False
            self._stepkeep = Run(self, checkpoints, settings, cleanup)
            cleanup.enter_context(
                wrapped(self, "get_train_dataloader", self._stepkeep.batches.build)
            )
            return super()._inner_training_loop(*args, **kwargs)

    @property
    def _stepkeep_run(self) -> Run:
        if self._stepkeep is None:
            raise InvalidUseError("StepkeepTrainer saves only inside its own training loop")
        return self._stepkeep

    def set_initial_training_values(self, args: Any, dataloader: DataLoader[Any]) -> Any:
        if self._stepkeep:
            self._stepkeep.batches.loader = dataloader
        return super().set_initial_training_values(args, dataloader)

    def _init_training_state(
        self, max_steps: int, num_update_steps_per_epoch: int, *args: Any, **kwargs: Any
    ) -> tuple[int, int]:
        """The Trainer fixes its first epoch here, so the optimizer is built ahead of its turn."""
        super()._init_training_state(max_steps, num_update_steps_per_epoch, *args, **kwargs)
        return self._stepkeep_run.begin(max_steps, num_update_steps_per_epoch), 0

    def _run_epoch(self, **arguments: Any) -> None:  # type: ignore[override]
        run = self._stepkeep_run
        batches = run.batches
        batches.begin_epoch()
        arguments |= {"epoch": batches.epoch, "train_dataloader": batches.draw()}
        if batches.used:
            # The Trainer counts on from there, but `get_batch_samples` has the batches.
            arguments |= {
                "resume_from_checkpoint": "stepkeep",
                "epochs_trained": batches.epoch,
                "steps_trained_in_current_epoch": batches.used,
                "train_dataloader": DataLoader(
                    TensorDataset(torch.empty(0)), generator=torch.Generator()
                ),
            }
        if batches.length:
            steps = math.ceil(batches.length / self.args.gradient_accumulation_steps)
            arguments |= {"steps_in_epoch": batches.length, "num_update_steps_per_epoch": steps}
        with suppress(Stop):
            super()._run_epoch(**arguments)  # type: ignore[no-untyped-call]
            run.end_epoch()
        if run.stopped:
            self.stopped = self.control.should_training_stop = True

    def get_batch_samples(self, epoch_iterator: Iterator[Any], *args: Any, **kwargs: Any) -> Any:
        if self._stepkeep:
            self._stepkeep.before_batches()
            epoch_iterator = self._stepkeep.batches.draw()
        return super().get_batch_samples(epoch_iterator, *args, **kwargs)

    def get_eval_dataloader(self, *args: Any, **kwargs: Any) -> DataLoader[Any]:
        loader = super().get_eval_dataloader(*args, **kwargs)
        if self._stepkeep:
            self._stepkeep.shield(loader)
        return loader

    def _evaluate(
        self, trial: Any, ignore_keys_for_eval: Any, skip_scheduler: bool = False
    ) -> dict[str, float]:
        run = self._stepkeep
        if run and run.is_resumed and skip_scheduler:
            return {}  # That of `eval_on_start`, which the run has had.
        metrics = super()._evaluate(trial, ignore_keys_for_eval, skip_scheduler)
        if run:
            run.note(metrics)
        return metrics

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        self._stepkeep_run.request_save()

    def _load_rng_state(self, checkpoint: str | None) -> None:
        """The generators came back with the checkpoint."""

    def _finalize_training(self, *args: Any, **kwargs: Any) -> Any:
        self._stepkeep_run.end()
        return super()._finalize_training(*args, **kwargs)  # type: ignore[no-untyped-call]


def _folder_of_trial(trainer: Any, trial: Any, dir: str | os.PathLike[str]) -> Path:
    """A later search numbers its trials from 0 again, and must not resume those of other values."""
    values = getattr(trial, "params", None) or (trial if isinstance(trial, dict) else {})
    digest = hashlib.sha256(repr(sorted(values.items())).encode()).hexdigest()[:8]
    return Path(dir, f"{Path(trainer._get_output_dir(trial)).name}-{digest}")
