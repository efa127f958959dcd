"""Goes on from a `checkpoint-N` of the stock Trainer, through the Trainer's own loaders."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from transformers import Trainer, TrainerState

from .. import FileListMismatchError
from .._old_files import check_archive, read_json, reading
from ..loader._patching import swapped
from ._state import SharedState

_WAY_OUT = 'Name an earlier one as resume_from_checkpoint, or set resume="never" for a new run'


def newest_in(output_dir: str | os.PathLike[str]) -> Path | None:
    names = (each for each in Path(output_dir).glob("checkpoint-*") if each.is_dir())
    found = [
        each for each in names if re.fullmatch(r"checkpoint-\d+", each.name) and not is_ours(each)
    ]
    return max(found, key=lambda each: int(each.name.partition("-")[2]), default=None)


def is_ours(folder: Path) -> bool:
    return (folder / "manifest.json").exists() or (folder / "SHA256SUMS").exists()


def take_over(trainer: Any, folder: Path, shared: SharedState) -> None:
    """Loads all but the generators, and changes no file."""
    _require_whole(trainer, folder)
    if trainer.is_deepspeed_enabled:
        integration = import_module("transformers.integrations.deepspeed")
        with _restricted_pickle():
            is_strict = not hasattr(trainer.model, "peft_config")
            integration.deepspeed_load_checkpoint(trainer.model_wrapped, str(folder), is_strict)
    else:
        trainer._load_from_checkpoint(
            str(folder), trainer.model_wrapped if trainer.is_fsdp_enabled else None
        )
    Trainer._load_optimizer_and_scheduler(trainer, str(folder))
    trainer._load_scaler(str(folder))
    state = TrainerState.load_from_json(str(folder / "trainer_state.json"))
    shared.load_state_dict(asdict(state))
    if step := state.best_global_step:
        shared.stock_best = {
            "step": step,
            "path": str(folder.absolute().with_name(f"checkpoint-{step}")),
        }


def load_generators(trainer: Any, folder: Path) -> None:
    Trainer._load_rng_state(trainer, str(folder))


def _require_whole(trainer: Any, folder: Path) -> None:
    """The Trainer passes over a missing optimizer, and checks no file's contents."""
    needed = ["trainer_state.json"]
    if not trainer.is_deepspeed_enabled:
        needed += ["scheduler.pt", *([] if trainer.is_fsdp_enabled else ["optimizer.pt"])]
    for name in needed:
        if not (folder / name).is_file():
            raise FileListMismatchError(
                f"{folder / name} is missing, so it cannot be resumed. {_WAY_OUT}"
            )
    read_json(folder / "trainer_state.json")
    ranks, rank = trainer.args.world_size, trainer.args.process_index
    for number, path in enumerate(sorted(folder.rglob("*"))):
        if path.suffix == ".safetensors":
            with reading(path):
                import_module("safetensors").safe_open(path, "pt")
        elif path.suffix in (".pt", ".pth") and number % ranks == rank:
            with reading(path):
                check_archive(path)


@contextmanager
def _restricted_pickle() -> Iterator[None]:
    """DeepSpeed asks torch for unrestricted pickle."""
    names = {
        "runtime.fp16.loss_scaler": ("LossScaler", "DynamicLossScaler"),
        "runtime.zero.config": ("ZeroStageEnum",),
        "utils.tensor_fragment": ("fragment_address",),
    }
    classes = [
        getattr(import_module(f"deepspeed.{module}"), name)
        for module in names
        for name in names[module]
    ]
    load = torch.load
    with (
        torch.serialization.safe_globals(classes),
        swapped(
            torch, "load", lambda *args, **kwargs: load(*args, **kwargs | {"weights_only": True})
        ),
    ):
        yield
