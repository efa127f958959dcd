"""Which checkpoints of an old run to convert, in which order, and at which steps."""

from collections.abc import Callable
from pathlib import Path

from .. import Error, InvalidUseError, NotFoundError
from .._old_files.files import Record, read_json, read_text
from ._dictionaries import Keys, read_file
from ._layouts import Layouts
from ._old import OldCheckpoint, updates_counted_by

Say = Callable[[str], None]

_POINTERS = ("latest_checkpoint.txt", "latest_checkpointed_iteration.txt", "current.json", "latest")


def history(
    source: Path, step: int | None, keys: Keys, scratch: Path, say: Say
) -> list[tuple[int, OldCheckpoint]]:
    """The checkpoints with their steps, oldest first. `step` is the user's for the last one."""
    layouts = Layouts(keys, scratch)
    if source.is_file():
        olds = [read_file(source, keys)]
    elif not source.is_dir():
        raise NotFoundError(f"{source} is no folder and no file")
    else:
        layout = layouts.of(source)
        olds = [layout.read(source)] if layout else _read_run(source, layouts, say)
    last = olds[-1]
    step = _step_of(last, step, say)
    # A loop that counts from 0 does so in every checkpoint.
    offset = step - last.steps[0] if last.steps else 0
    return [(old.steps[0] + offset, old) for old in olds[:-1]] + [(step, last)]


def _read_run(run: Path, layouts: Layouts, say: Say) -> list[OldCheckpoint]:
    newest = _pointed_at(run, layouts)
    olds = []
    for folder in sorted(filter(Path.is_dir, run.iterdir())):
        if folder.is_symlink() and folder.resolve().parent == run.resolve() and folder != newest:
            continue
        layout = layouts.of(folder)
        if layout is None or not (folder == newest or layout.is_published(folder)):
            say(f"{folder}: left out, as it is no finished checkpoint")
            continue
        try:
            old = layout.read(folder)
            if newest not in (None, folder):
                old.weights()  # Now, as their damage is not to end the migration.
            olds.append(old)
        except Error as error:
            if newest in (None, folder):
                raise
            say(f"{folder}: left out: {error}")
    if not olds:
        raise NotFoundError(
            f"{run} is no checkpoint in a known layout, and holds none. If each checkpoint is a "
            "single file, name the one to resume from"
        )
    if len(olds) > 1 and (stepless := [old.folder.name for old in olds if not old.steps]):
        raise InvalidUseError(
            f"{run} cannot be put in order, as no step is recorded in {', '.join(stepless)}; "
            "name the one checkpoint to resume from, and give its --step"
        )
    olds.sort(key=lambda old: (old.steps, old.folder == newest))
    while newest is not None and olds[-1].folder != newest:
        say(f"{olds.pop().folder}: left out, as the run's pointer names the older {newest.name}")
    return olds


def _pointed_at(run: Path, layouts: Layouts) -> Path | None:
    pointer = next(filter(Path.is_file, (run / name for name in _POINTERS)), None)
    if pointer is None:
        return None
    if pointer.suffix == ".json":
        text = Record(pointer, read_json(pointer)).need("directory", str)
    else:
        text = read_text(pointer)
    # An absolute path is out of date once the run has been moved or copied.
    folder = run / Path(text).name
    if folder.name == ".." or layouts.of(folder) is None:
        raise NotFoundError(f"{pointer} names {text!r}, which is no old checkpoint in {run}")
    return folder


def _step_of(old: OldCheckpoint, given: int | None, say: Say) -> int:
    allowed = " or ".join(map(str, old.steps))
    if given is not None:
        if old.steps and given not in old.steps and not old.is_step_a_guess:
            raise InvalidUseError(f"--step is {given}, but {old.folder} holds {allowed} updates")
        return given
    if len(old.steps) == 1:
        return old.steps[0]
    counted = updates_counted_by(old.optimizer)
    if counted is not None and counted in old.steps:
        say(f"{old.folder}: holds {allowed} updates, and its optimizer has counted {counted}")
        return counted
    raise InvalidUseError(
        f"{old.folder} does not record how many updates it holds"
        + (f", which may be {allowed}" if allowed else "")
        + (f"; its optimizer has counted {counted}" if counted else "")
        + ". Give the number as --step"
    )
