"""Lays a checkpoint out so that `from_pretrained` opens it."""

import warnings
from functools import partial
from importlib import import_module
from typing import Any

from transformers import PreTrainedModel

from .. import Checkpointer
from .._binding.abi import Role
from .._items.state import Saved
from .._torch.module_index import address_of
from .._torch.modules import ModuleItem
from .._torch.pretrained import TokenizerWriter, write_config


def has_adapter(model: object) -> bool:
    return bool(getattr(model, "peft_config", None))


class _Trainable(ModuleItem):
    """With the frozen weights that PEFT saves too, such as an embedding that has new rows."""

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        state_of = import_module("peft").get_peft_model_state_dict

        with warnings.catch_warnings(action="ignore"):  # Every save will say the same.
            states = [state_of(model, adapter_name=each) for each in model.peft_config]
        kept = {address_of(tensor) for state in states for tensor in state.values()}
        self._kept = {name for name, each in self.parameters().items() if address_of(each) in kept}

    def role_of(self, name: str, role: Role, saved: Saved | None) -> Role | None:
        is_kept = name in self._kept and (saved is None or name in saved.specs)
        return Role.PARAMETER if is_kept else role


def track_model(checkpoints: Checkpointer, trainer: Any) -> str:
    """Returns the name of the item that holds the weights."""
    model = trainer.accelerator.unwrap_model(trainer.model, keep_torch_compile=False)
    # PEFT's file is for inference: it lacks buffers, and holds a prompt in place of its encoder. So
    # a resume reads an item of its own, whose name does not pass it off as a whole model.
    item = "trainable" if has_adapter(model) else "model"
    checkpoints.track(**{item: _Trainable(model) if has_adapter(model) else ModuleItem(model)})
    if has_adapter(model):
        checkpoints.track_writer("adapter", lambda folder: model.save_pretrained(str(folder)))
    elif isinstance(model, PreTrainedModel):
        checkpoints.track_writer("config", partial(write_config, model))

    tokenizer = trainer.processing_class
    if tokenizer is None:
        tokenizer = getattr(trainer.data_collator, "tokenizer", None)
    if tokenizer is not None:
        checkpoints.track_writer("tokenizer", TokenizerWriter(tokenizer))
    return item
