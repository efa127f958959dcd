"""Where the new run goes. Part of a run would resume from too far back, so it is converted in a
scratch folder first."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from .. import AlreadyExistsError, InvalidUseError, IoError, NotFoundError, Reader
from .._binding.paths import as_path, is_address
from .._codec.tree import dump
from .._run.settings import effective_settings

_SCRATCH = ".stepkeep-migrating-"


@dataclass(frozen=True)
class Staging:
    scratch: Path
    bucket: str | None = None
    """The mirror for the last save. It takes the whole run, the newest checkpoint first."""

    @property
    def run(self) -> Path:
        return self.scratch / "run"


@contextmanager
def staging_for(destination: str, source: Path) -> Iterator[Staging]:
    """What the block writes to `Staging.run` is at `destination` when it ends."""
    with _without_overrides():
        place = effective_settings(dump({"dir": destination}))["dir"]
        with _for_bucket(place) if is_address(place) else _for_folder(Path(place), source) as made:
            yield made


@contextmanager
def _without_overrides() -> Iterator[None]:
    """Variables such as STEPKEEP_SET are meant for a training program, and may name another run."""
    hidden = {
        name: os.environ.pop(name) for name in list(os.environ) if name.startswith("STEPKEEP_")
    }
    try:
        yield
    finally:
        os.environ.update(hidden)


@contextmanager
def _for_folder(destination: Path, source: Path) -> Iterator[Staging]:
    run = destination.resolve()
    if run.is_relative_to(source.resolve()):
        raise InvalidUseError(f"{destination} lies inside {source}, which is never changed")
    if run.exists() and (not run.is_dir() or any(run.iterdir())):
        raise AlreadyExistsError(f"{destination} is not empty; name a new folder")
    if run.is_mount():
        raise InvalidUseError(f"{destination} is a mount point; name a new folder in it")
    run.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=_SCRATCH, dir=run.parent) as scratch:
        yield (staging := Staging(Path(scratch)))
        staging.run.rename(run)
    descriptor = os.open(run.parent, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def _for_bucket(address: str) -> Iterator[Staging]:
    if _checkpoints_at(as_path(address)):
        raise AlreadyExistsError(f"{address} is not empty; name a new prefix")
    with TemporaryDirectory(prefix=_SCRATCH) as scratch:
        yield (staging := Staging(Path(scratch), address))
        arrived = _checkpoints_at(as_path(address))
        if missing := _checkpoints_at(staging.run) - arrived:
            raise IoError(
                f"{', '.join(sorted(missing))} could not be uploaded to {address}; migrate again"
                + (", to a new prefix" if arrived else "")
            )


def _checkpoints_at(run: Path) -> set[str]:
    try:
        return {each.path.name for each in Reader(run).list()}
    except NotFoundError:
        return set()
