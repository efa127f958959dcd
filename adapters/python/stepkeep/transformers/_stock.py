"""Goes on from a `checkpoint-N` of the stock Trainer, through the Trainer's own loaders."""

import os
import re
from dataclasses import asdict, fields
from importlib import import_module
from pathlib import Path
from typing import Any

from transformers import TrainerState

from .. import FileListMismatchError
from .._old_files.dcp_metadata import in_place_of_dcp_pickle
from .._old_files.files import Record, check_archive, read_json, reading
from .._old_files.pickles import Makers, in_place_of_torch_load
from .._old_files.unpickler import by_name
from ._model import has_adapter
from ._state import SharedState

_ADVICE = 'Name an earlier one as resume_from_checkpoint, or set resume="never" for a new run'


def newest_in(output_dir: str | os.PathLike[str]) -> Path | None:
    names = (each for each in Path(output_dir).glob("checkpoint-*") if each.is_dir())
    found = [
        each
        for each in names
        if re.fullmatch(r"checkpoint-\d+", each.name) and not is_stepkeep_checkpoint(each)
    ]
    return max(found, key=lambda each: int(each.name.partition("-")[2]), default=None)


def is_stepkeep_checkpoint(folder: Path) -> bool:
    return any((folder / name).exists() for name in ("manifest.json", "XXH128SUMS", "SHA256SUMS"))


def take_over(trainer: Any, folder: Path, shared: SharedState) -> None:
    """Takes over a stock Trainer's run: loads all but the generators, and changes no file."""
    _require_whole(trainer, folder)
    classes = _deepspeed_classes() if trainer.is_deepspeed_enabled else None
    with in_place_of_torch_load(classes), in_place_of_dcp_pickle():
        if trainer.is_deepspeed_enabled:
            integration = import_module("transformers.integrations.deepspeed")
            is_strict = not has_adapter(trainer.model)
            integration.deepspeed_load_checkpoint(trainer.model_wrapped, str(folder), is_strict)
        else:
            trainer._load_from_checkpoint(
                str(folder), trainer.model_wrapped if trainer.is_fsdp_enabled else None
            )
        type(trainer)._load_optimizer_and_scheduler(trainer, str(folder))
        type(trainer)._load_scaler(trainer, str(folder))
    state = read_state(folder)
    shared.load_state_dict(asdict(state))
    if step := state.best_global_step:
        shared.stock_best = {
            "step": step,
            "path": str(folder.absolute().with_name(f"checkpoint-{step}")),
        }


def load_generators(trainer: Any, folder: Path) -> None:
    with in_place_of_torch_load():
        type(trainer)._load_rng_state(trainer, str(folder))


def read_state(folder: Path) -> TrainerState:
    """Reads the state of any version. Older ones name the best checkpoint only by its path."""
    path = folder / "trainer_state.json"
    saved = Record(path, read_json(path)).fields
    state = TrainerState(
        **{each.name: saved[each.name] for each in fields(TrainerState) if each.name in saved}
    )
    if best := re.search(r"checkpoint-(\d+)/?$", state.best_model_checkpoint or ""):
        state.best_global_step = state.best_global_step or int(best[1])
    return state


def _require_whole(trainer: Any, folder: Path) -> None:
    """Refuses a torn checkpoint. The Trainer would skip a missing optimizer, and checks no file."""
    needed = ["trainer_state.json"]
    if not trainer.is_deepspeed_enabled:
        needed += ["scheduler.pt", *([] if trainer.is_fsdp_enabled else ["optimizer.pt"])]
    for name in needed:
        if not (folder / name).is_file():
            raise FileListMismatchError(
                f"{folder / name} is missing, so it cannot be resumed. {_ADVICE}"
            )
    read_state(folder)
    ranks, rank = trainer.args.world_size, trainer.args.process_index
    for number, path in enumerate(sorted(folder.rglob("*"))):
        if path.suffix == ".safetensors":
            with reading(path):
                import_module("safetensors").safe_open(path, "pt")
        elif path.suffix in (".pt", ".pth") and number % ranks == rank:
            with reading(path):
                check_archive(path)


def _deepspeed_classes() -> Makers:
    """The classes whose objects DeepSpeed's engine takes from a checkpoint as they are."""
    names = {
        "runtime.fp16.loss_scaler": ("LossScaler", "DynamicLossScaler"),
        "runtime.zero.config": ("ZeroStageEnum",),
        "utils.tensor_fragment": ("fragment_address",),
    }
    return by_name(
        *(
            getattr(import_module(f"deepspeed.{module}"), name)
            for module in names
            for name in names[module]
        )
    )
