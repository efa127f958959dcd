"""Lays a checkpoint out so that `from_pretrained` opens it."""

import copy
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from transformers import PreTrainedModel
from transformers.dynamic_module_utils import custom_object_save

from .. import Checkpointer


def has_adapter(model: object) -> bool:
    return bool(getattr(model, "peft_config", None))


def track_model(checkpoints: Checkpointer, trainer: Any) -> str:
    """Returns the name of the item that holds the weights."""
    model = trainer.accelerator.unwrap_model(trainer.model, keep_torch_compile=False)
    # PEFT's file is for inference: it lacks buffers, and holds a prompt in place of its encoder. So
    # a resume reads an item of its own, whose name does not pass it off as a whole model.
    item = "trainable" if has_adapter(model) else "model"
    checkpoints.track(**{item: model})
    if has_adapter(model):
        checkpoints.track_writer("adapter", lambda folder: model.save_pretrained(str(folder)))
    elif isinstance(model, PreTrainedModel):
        checkpoints.track_writer("config", partial(_write_config, model))

    tokenizer = trainer.processing_class
    if tokenizer is None:
        tokenizer = getattr(trainer.data_collator, "tokenizer", None)
    if tokenizer is not None:
        checkpoints.track_writer("tokenizer", partial(_write_tokenizer, tokenizer, {}))
    return item


def _write_config(model: Any, folder: Path) -> None:
    config = copy.deepcopy(model.config)
    config.architectures = [type(model).__name__]
    config.dtype = model.dtype
    if model.is_remote_code():
        custom_object_save(model, folder, config=config)
    config.save_pretrained(folder)
    if model.can_generate():
        model.generation_config.save_pretrained(folder)


def _write_tokenizer(tokenizer: Any, files: dict[Path, bytes], folder: Path) -> None:
    """Keeps its `files` from the first save, as training waits while a vocabulary is serialised."""
    if not files:
        with TemporaryDirectory(dir=folder) as own:  # Other ranks' writers use `folder` meanwhile.
            tokenizer.save_pretrained(own)
            written = filter(Path.is_file, Path(own).rglob("*"))
            files |= {path.relative_to(own): path.read_bytes() for path in written}
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
