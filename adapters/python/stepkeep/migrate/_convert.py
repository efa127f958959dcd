"""Saves old checkpoints as new ones, through the Checkpointer."""

import os
import re
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

from .. import AlreadyExistsError, Checkpointer, Event, InvalidUseError
from ._history import Say, history
from ._items import Weights, as_json, generators_item
from ._layouts import Old

_WORDS_FOR_STEP = "(|step|global[-_]?step|iter|iteration|update|checkpoint|ckpt)"


def migrate(
    source: Path, destination: Path, step: int | None, trainable_only: bool, say: Say
) -> None:
    """Makes `destination` whole or not at all: part of a run would resume from too far back."""
    run = destination.resolve()
    if run.is_relative_to(source.resolve()):
        raise InvalidUseError(f"{destination} lies inside {source}, which is never changed")
    if run.exists() and (not run.is_dir() or any(run.iterdir())):
        raise AlreadyExistsError(f"{destination} is not empty; name a new folder")
    if run.is_mount():
        raise InvalidUseError(f"{destination} is a mount point; name a new folder in it")
    olds = history(source.resolve(), step, say)
    run.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".stepkeep-migrating-", dir=run.parent) as scratch:
        staged = Path(scratch, "run")
        while olds:
            step, old = olds.pop(0)
            name = _save(old, step, staged, trainable_only, say)
            say(f"{old.folder} -> {destination / name}")
            for note in old.notes:
                say(f"  {note}")
        staged.rename(run)
    _sync(run.parent)
    say(f"{destination} is ready, with step {step} as its newest")


def _save(old: Old, step: int, run: Path, trainable_only: bool, say: Say) -> str:
    """Returns the name of the new folder."""
    items = {
        "optimizer": old.optimizer,
        "scheduler": old.scheduler,
        "rng_tracker": old.named_generators,
    }
    model = Weights(old, trainable_only)
    old.notes += [note for record in old.records for note in record.left_behind()]
    old.notes += [f"it has no {name}" for name in ("optimizer", "scheduler") if not items[name]]
    if absent := [kind for kind in ("python", "numpy", "torch") if kind not in old.generators]:
        old.notes.append(f"it has no generators of {', '.join(absent)}")

    def pass_on_warning(event: Event) -> None:
        if event.kind == "warning":
            say(f"{old.folder}: {event.message}")

    metadata = as_json(old.metadata) | {"migrated_from": old.folder.name}
    with Checkpointer(
        run,
        contract=old.contract,
        metadata=metadata,
        trainable_only=trainable_only,
        mode="sync",
        quiet=True,
    ) as checkpoints:
        checkpoints.add_listener(pass_on_warning)
        checkpoints.set_progress(old.progress)
        checkpoints.track(model=model, rng=generators_item(old.generators))
        checkpoints.track(**{name: state for name, state in items.items() if state})
        checkpoints.track_writer("old_files", lambda folder: _copy(old.files, folder))
        *preferred, last_resort = _tags_for(old, step)
        for tag in preferred:
            with suppress(AlreadyExistsError, InvalidUseError):  # Taken, or a word such as "best".
                return checkpoints.save(step, tag=tag).name
        return checkpoints.save(step, tag=last_resort).name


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
