"""What the TrainingArguments say about saving, in stepkeep's terms."""

from typing import Any

from transformers import TrainingArguments

from .. import InvalidUseError, Settings
from .._trainers import has_trigger
from ._model import has_adapter

_RETENTION = {"keep_last", "keep_best", "keep_every_steps"}


def settings_for(trainer: Any, given: Settings) -> Settings:
    args = trainer.args
    implied = Settings()
    if has_adapter(trainer.model):
        implied["trainable_only"] = True
    if args.save_total_limit:
        implied["keep_last"] = args.save_total_limit
    if metric := args.metric_for_best_model:
        metric = implied["best_metric"] = metric if metric.startswith("eval_") else f"eval_{metric}"
    if args.greater_is_better and (not metric or given.get("best_metric", metric) == metric):
        implied["best_mode"] = "max"
    settings = implied | given
    prunes = any(settings.get(key) for key in _RETENTION)
    if settings.get("best_metric") and "keep_best" not in settings:
        if prunes:
            settings["keep_best"] = 1
        elif args.load_best_model_at_end:
            settings |= Settings(keep_best=1, keep_every_steps=1)  # Saves the best, prunes nothing.
    return settings


def overrides_default_interval(args: Any, settings: Settings) -> bool:
    """Whether the user has chosen when to save, and `save_steps` still has its default."""
    return has_trigger(settings) and args.save_steps == TrainingArguments.save_steps


def refuse_conflicts(trainer: Any) -> None:
    args = trainer.args
    if trainer.is_fsdp_xla_enabled:
        raise InvalidUseError("StepkeepTrainer cannot save the shards of FSDP on XLA")
    if getattr(args, "enable_jit_checkpoint", False):
        raise InvalidUseError(
            "enable_jit_checkpoint would have the Trainer answer SIGTERM with a save of its own. "
            'Turn it off, and give signals=["SIGTERM"] to configure_checkpoints'
        )
    if args.save_only_model:
        raise InvalidUseError(
            "save_only_model makes checkpoints that cannot resume. Turn it off; to leave out the "
            'optimizer all the same, give skip=["optimizer"] to configure_checkpoints'
        )
