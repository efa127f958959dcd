"""Writers for the files that Hugging Face's `from_pretrained` reads beside the weights."""

import copy
import json
import warnings
from collections.abc import Callable
from functools import cached_property, partial
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from .._codec.arrays import is_distributed, is_instance

Writer = Callable[[Path], object]

_WRAPPERS = (
    ("torch.nn.parallel", "DistributedDataParallel", "module"),
    ("torch.nn.parallel", "DataParallel", "module"),
    ("torch._dynamo.eval_frame", "OptimizedModule", "_orig_mod"),
    ("torch.distributed.fsdp", "FullyShardedDataParallel", "module"),
    ("deepspeed", "DeepSpeedEngine", "module"),
)


def writer_for(subfolder: str, model: Any) -> Writer | None:
    """For a model that a loop of one's own tracks."""
    for package, wrapper, inner in _WRAPPERS:
        if is_instance(model, package, wrapper):
            return writer_for(subfolder, getattr(model, inner))
    if is_instance(model, "peft", "PeftModel"):
        return _Optional("adapter_config.json", subfolder, AdapterWriter(model).write_if_whole)
    if is_instance(model, "transformers.modeling_utils", "PreTrainedModel"):
        return _Optional("config.json", subfolder, partial(write_config, model))
    return None


class _Optional:
    """A writer that nobody has asked for. It yields to the loop's own, and never fails a save."""

    def __init__(self, file: str, subfolder: str, write: Writer) -> None:
        self._file, self._subfolder = file, subfolder
        self._write: Writer | None = write

    def __call__(self, checkpoint: Path) -> None:
        folder = checkpoint / self._subfolder
        if self._write is None or (folder / self._file).exists():
            return
        try:
            folder.mkdir(exist_ok=True)
            self._write(folder)
        except (TypeError, ValueError, RuntimeError) as error:
            self._write = None
            (folder / self._file).unlink(missing_ok=True)
            warnings.warn(
                f"stepkeep: checkpoints and exports will lack {self._file}: {error}", stacklevel=1
            )


def _is_sharded(parameter: Any) -> bool:
    return (
        is_distributed(parameter)
        or hasattr(parameter, "ds_tensor")
        or hasattr(parameter, "_fsdp_flattened")
    )


def adapter_names(model: Any, adapter: str) -> dict[str, str]:
    """From each name in PEFT's file to that of its tensor in the model. It reads no weights."""
    from .module_index import ModuleIndex

    index = ModuleIndex(model)
    marks = {
        name: import_module("torch").empty(0) for name in (*index.parameters, *index.buffers())
    }
    names = {id(mark): name for name, mark in marks.items()}
    with warnings.catch_warnings(action="ignore"):
        state = import_module("peft").get_peft_model_state_dict(model, marks, adapter)
    return {key: names[id(mark)] for key, mark in state.items() if id(mark) in names}


class AdapterWriter:
    """PEFT asks the Hub whether the embedding has new rows, so it is left to decide only once."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._with_embedding: bool | None = None

    @cached_property
    def _names(self) -> dict[str, str]:
        return adapter_names(self._model, self._model.active_adapter)

    def write_if_whole(self, folder: Path) -> None:
        """Else an export, which prefers the adapter, would lack what has been trained beside it."""
        from .module_index import ModuleIndex

        model = self._model
        parameters = ModuleIndex(model).parameters
        held = {id(parameters[name]) for name in self._names.values() if name in parameters}
        is_whole = all(id(each) in held for each in parameters.values() if each.requires_grad)
        if is_whole or model.active_peft_config.is_prompt_learning:
            self(folder)

    def _describe(self, folder: Path) -> None:
        """No rank has the whole adapter, so an export puts it together by these names."""
        model = self._model
        config = copy.deepcopy(model.peft_config[model.active_adapter])
        config.inference_mode = True
        config.save_pretrained(str(folder))
        (folder / "adapter_names.json").write_text(json.dumps(self._names))

    def __call__(self, folder: Path) -> None:
        if any(map(_is_sharded, self._model.parameters())):
            self._describe(folder)
            return
        with warnings.catch_warnings(action="ignore"):
            if self._with_embedding is None:
                state_of = partial(import_module("peft").get_peft_model_state_dict, self._model)
                self._with_embedding = any(
                    len(state_of(adapter_name=name))
                    > len(state_of(adapter_name=name, save_embedding_layers=False))
                    for name in self._model.peft_config
                )
            self._model.save_pretrained(str(folder), save_embedding_layers=self._with_embedding)


def write_config(model: Any, folder: Path) -> None:
    config = copy.deepcopy(model.config)
    # FSDP2 gives a model a subclass of its own.
    config.architectures = [
        next(each.__name__ for each in type(model).__mro__ if not hasattr(each, "unshard"))
    ]
    config.dtype = model.dtype
    if model._auto_class is not None:
        import_module("transformers.dynamic_module_utils").custom_object_save(
            model, folder, config=config
        )
    # Not through `save_pretrained`, which refuses settings that merely have no effect.
    config.to_json_file(folder / "config.json")
    if model.can_generate():
        model.generation_config.to_json_file(folder / "generation_config.json")


class TokenizerWriter:
    """Keeps its files from the first save, as training waits while a vocabulary is serialised."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._files: dict[Path, bytes] = {}

    def __call__(self, folder: Path) -> None:
        if not self._files:
            with TemporaryDirectory(
                dir=folder
            ) as own:  # Other ranks' writers use `folder` meanwhile.
                self._tokenizer.save_pretrained(own)
                written = filter(Path.is_file, Path(own).rglob("*"))
                self._files = {path.relative_to(own): path.read_bytes() for path in written}
        for name, content in self._files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content)
