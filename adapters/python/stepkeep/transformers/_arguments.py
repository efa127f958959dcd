"""What the TrainingArguments say about saving, in stepkeep's terms."""

from typing import Any

from transformers import TrainingArguments

from .. import InvalidUseError, Settings
from .._run.settings import inspect_settings
from ._model import has_adapter
from ._names import NAMES


def settings_for(trainer: Any, given: Settings) -> Settings:
    args = trainer.args
    implied = Settings()
    if has_adapter(trainer.model):
        implied["trainable_only"] = True
    if args.save_total_limit:
        implied["keep_last"] = args.save_total_limit
    if metric := args.metric_for_best_model:
        metric = implied["best_metric"] = metric if metric.startswith("eval_") else f"eval_{metric}"
    is_trainers_metric = not metric or given.get("best_metric", metric) == metric
    if args.greater_is_better is not None and is_trainers_metric:
        implied["best_mode"] = "max" if args.greater_is_better else "min"
    settings = implied | given
    so_far = inspect_settings(settings)
    if so_far.best_metric and "keep_best" not in settings:
        if so_far.prunes:
            settings["keep_best"] = 1
        elif args.load_best_model_at_end:
            settings |= Settings(keep_best=1, keep_every_steps=1)  # Saves the best, prunes nothing.
    return settings


def overrides_default_interval(args: Any, settings: Settings) -> bool:
    """Whether the user has chosen when to save, and `save_steps` still has its default."""
    return (
        inspect_settings(settings).has_trigger and args.save_steps == TrainingArguments.save_steps
    )


def refuse_conflicts(trainer: Any) -> None:
    args = trainer.args
    if trainer.is_fsdp_xla_enabled:
        raise InvalidUseError("StepkeepTrainer cannot save the shards of FSDP on XLA")
    has_jit = NAMES.declares(".training_args:TrainingArguments", "enable_jit_checkpoint")
    if has_jit and args.enable_jit_checkpoint:
        raise InvalidUseError(
            "enable_jit_checkpoint would have the Trainer answer SIGTERM with a save of its own. "
            'Turn it off, and give signals=["SIGTERM"] to configure_checkpoints'
        )
    if args.save_only_model:
        raise InvalidUseError(
            "save_only_model makes checkpoints that cannot resume. Turn it off; to leave out the "
            'optimizer all the same, give skip=["optimizer"] to configure_checkpoints'
        )
