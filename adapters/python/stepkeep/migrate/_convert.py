"""Saves old checkpoints as new ones, through the Checkpointer."""

import math
import os
import re
import shutil
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from .. import (
    AlreadyExistsError,
    Checkpointer,
    Event,
    InvalidUseError,
    UnsupportedError,
    per_position,
)
from .._old_files import Inert
from ._dictionaries import Keys
from ._history import Say, history
from ._items import Weights, as_json, as_optimizer, generators_item, leaves
from ._old import Old

_WORDS_FOR_STEP = "(|step|global[-_]?step|iter|iteration|update|checkpoint|ckpt)"


@dataclass(frozen=True)
class Request:
    step: int | None
    epoch: int | None
    keys: Keys
    trainable_only: bool
    allow_incomplete: bool


def migrate(source: Path, destination: Path, request: Request, say: Say) -> None:
    """Makes `destination` whole or not at all: part of a run would resume from too far back."""
    run = destination.resolve()
    if run.is_relative_to(source.resolve()):
        raise InvalidUseError(f"{destination} lies inside {source}, which is never changed")
    if run.exists() and (not run.is_dir() or any(run.iterdir())):
        raise AlreadyExistsError(f"{destination} is not empty; name a new folder")
    if run.is_mount():
        raise InvalidUseError(f"{destination} is a mount point; name a new folder in it")
    run.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".stepkeep-migrating-", dir=run.parent) as scratch:
        olds = history(source.resolve(), request.step, request.keys, Path(scratch), say)
        if request.epoch is not None:
            olds[-1][1].epoch = request.epoch
        staged = Path(scratch, "run")
        while olds:
            step, old = olds.pop(0)
            name = _save(old, step, staged, request, say)
            say(f"{old.folder} -> {destination / name}")
            for note in old.notes:
                say(f"  {note}")
        staged.rename(run)
    _sync(run.parent)
    say(f"{destination} is ready, with step {step} as its newest")


def _unread(old: Old) -> tuple[dict[str, Any], dict[str, Any], list[str]]:
    """The fields that no layout knows: as items if they are state, else as plain values, and the
    names of those that are state but cannot be items."""
    items, values, lost = {}, {}, []
    for record in old.records:
        for key, value in record.unread().items():
            found = list(leaves(value))
            has_tensors = any(isinstance(each, torch.Tensor) and each.dim() for each in found)
            # The state dicts of a scheduler and of a gradient scaler have none.
            is_state = isinstance(value, dict) and not value.keys().isdisjoint(
                ("last_epoch", "scale")
            )
            if not has_tensors and not is_state:
                values[key] = as_json(value)
            elif (
                isinstance(value, dict | torch.Tensor)
                and re.fullmatch(r"\w+", key, re.ASCII)
                and not any(isinstance(each, Inert) for each in found)
            ):
                items[key] = as_optimizer(dict(value)) if isinstance(value, dict) else value
            else:
                lost.append(f"{key!r} of {record.path}")
    return items, values, lost


def _items_of(old: Old, weights: Weights | None) -> dict[str, Any]:
    usual = {
        "model": weights,
        "optimizer": old.optimizer and as_optimizer(old.optimizer),
        "scheduler": old.scheduler,
        "rng_tracker": old.named_generators,
    }
    return _unread(old)[0] | {name: each for name, each in usual.items() if each} | old.items


def _account_for(old: Old, request: Request) -> None:
    """Notes what comes along and what does not."""
    items, values, lost = _unread(old)
    lost += old.state_files()
    if lost and not request.allow_incomplete:
        raise UnsupportedError(
            f"training may need {', '.join(lost)}, which cannot be carried over. "
            "To go on without, add --allow-incomplete"
        )
    read = (old.metadata, *(record.fields for record in old.records))
    classes = {each.class_name for each in leaves(read) if isinstance(each, Inert)}
    have = _items_of(old, None).keys()
    lists = {
        "not carried over": dict.fromkeys([*lost, *(path.name for path in old.other_files)]),
        "further items": items,
        "in `progress`" if old.progress is None else "in `metadata`": values,
        "read as plain data, without their classes": sorted(classes),
    }
    old.notes += [f"{title}: {', '.join(names)}" for title, names in lists.items() if names]
    old.notes += [f"it has no {name}" for name in ("optimizer", "scheduler") if name not in have]
    if absent := [kind for kind in ("python", "numpy", "torch") if kind not in old.generators]:
        old.notes.append(f"it has no generators of {', '.join(absent)}")
    if old.other_ranks:
        old.notes.append(
            f"it is for {1 + len(old.other_ranks)} ranks; for another count, set on_world_change=reshard"
        )
    if old.progress is None:
        old.progress = values or None
    else:
        old.metadata |= values
    old.metrics |= {
        key: value for key, value in values.items() if type(value) is float and math.isfinite(value)
    }


def _save(old: Old, step: int, run: Path, request: Request, say: Say) -> str:
    """As the old ranks would have, with a thread for each. Returns the name of the new folder."""
    parts, store = [old, *old.other_ranks], torch.distributed.HashStore()  # type: ignore[attr-defined]
    models = {
        read: Weights(read(), old.folder, request.trainable_only)
        for read in {part.weights for part in parts if "model" not in part.items}
    }
    _account_for(old, request)
    metadata = as_json(old.metadata) | {"migrated_from": old.folder.name}

    def pass_on_warning(event: Event) -> None:
        if event.kind == "warning":
            say(f"{old.folder}: {event.message}")

    def save_as(rank: int, part: Old) -> str:
        items = _items_of(part, models.get(part.weights)) | {
            "rng": generators_item(part.generators)
        }
        if old.is_by_position:
            items = {name: per_position(each) for name, each in items.items()}
        with Checkpointer(
            run,
            contract=old.contract,
            metadata=metadata,
            group=torch.distributed.ProcessGroup(store, rank, len(parts)),
            position=rank if old.is_by_position else 0,
            trainable_only=request.trainable_only,
            pointer=old.pointer,
            mode="sync",
            quiet=True,
        ) as checkpoints:
            if rank == 0:
                checkpoints.add_listener(pass_on_warning)
            checkpoints.set_progress(old.progress)
            checkpoints.track(**items)
            checkpoints.track_writer("old_files", lambda folder: _copy(old.files, folder))
            save = partial(checkpoints.save, step, epoch=old.epoch, metrics=old.metrics)
            *preferred, last_resort = _tags_for(old, step)
            for tag in preferred:
                # Taken, or a word such as "best".
                with suppress(AlreadyExistsError, InvalidUseError):
                    return save(tag=tag).name
            return save(tag=last_resort).name

    with ThreadPoolExecutor(len(parts)) as threads:
        others = [threads.submit(save_as, rank, part) for rank, part in enumerate(parts[1:], 1)]
        name = save_as(0, old)
        for each in others:
            each.result()
    return name


def _tags_for(old: Old, step: int) -> list[str | None]:
    if not old.named_by_caller:
        return [None]
    name = old.folder.name
    spells_step = re.fullmatch(rf"(?i){_WORDS_FOR_STEP}[-_=]?0*{step}", name)
    return [None if spells_step else name, f"old-{name}"]


def _copy(files: dict[str, Path], checkpoint: Path) -> None:
    for place, source in files.items():
        if source.is_dir():
            _copy({f"{place}/{path.name}": path for path in source.iterdir()}, checkpoint)
        else:
            (checkpoint / place).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source, checkpoint / place)


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
