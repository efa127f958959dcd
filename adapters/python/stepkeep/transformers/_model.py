"""Lays a checkpoint out so that `from_pretrained` opens it."""

from functools import partial
from typing import Any

from transformers import PreTrainedModel

from .. import Checkpointer
from .._binding.abi import Role
from .._items.state import Saved
from .._run.engines import flat_engine_of
from .._torch.flat import FlatModuleItem
from .._torch.module_index import ModuleIndex
from .._torch.modules import ModuleItem
from .._torch.pretrained import AdapterWriter, TokenizerWriter, adapter_names, write_config


def has_adapter(model: object) -> bool:
    return bool(getattr(model, "peft_config", None))


class _Trainable(ModuleItem):
    def __init__(self, model: Any, kept: set[str]) -> None:
        super().__init__(model)
        self._kept = kept

    def role_of(self, name: str, role: Role, saved: Saved | None) -> Role | None:
        is_kept = name in self._kept and (saved is None or name in saved.specs)
        return Role.PARAMETER if is_kept and role == Role.FROZEN_PARAMETER else role


def _kept_by_peft(model: Any) -> set[str]:
    """It saves some frozen weights too, such as an embedding that has new rows."""
    names = {name for each in model.peft_config for name in adapter_names(model, each).values()}
    parameters = ModuleIndex(model).parameters
    kept = {id(parameters[name]) for name in names & parameters.keys()}
    return {name for name, each in parameters.items() if id(each) in kept}  # With their ties.


def track_model(checkpoints: Checkpointer, trainer: Any) -> str:
    """Returns the name of the item that holds the weights."""
    model = trainer.accelerator.unwrap_model(trainer.model, keep_torch_compile=False)
    # PEFT's file is for inference: it lacks buffers, and holds a prompt in place of its encoder. So
    # a resume reads an item of its own, whose name does not pass it off as a whole model.
    item = "trainable" if has_adapter(model) else "model"
    kept = _kept_by_peft(model) if has_adapter(model) else set()
    engine = flat_engine_of(trainer.model_wrapped)
    checkpoints.track(**{item: FlatModuleItem(engine, kept) if engine else _Trainable(model, kept)})
    if has_adapter(model):
        checkpoints.track_writer("adapter", AdapterWriter(model))
    elif isinstance(model, PreTrainedModel):
        checkpoints.track_writer("config", partial(write_config, model))

    tokenizer = trainer.processing_class
    if tokenizer is None:
        tokenizer = getattr(trainer.data_collator, "tokenizer", None)
    if tokenizer is not None:
        checkpoints.track_writer("tokenizer", TokenizerWriter(tokenizer))
    return item
