"""The settings as keywords. The library defines and checks them."""

import json
import os
from collections.abc import Iterable
from ctypes import c_char_p
from datetime import timedelta
from signal import Signals
from typing import Any, Literal, NamedTuple, TypedDict, cast

from .._binding import abi
from .._binding.errors import raise_if
from .._codec import arguments

StrPath = str | os.PathLike[str]


class Settings(TypedDict, total=False):
    """The settings that `Checkpointer` and the trainers' adapters take as keyword arguments.

    This class lists their names and types, for editors and type checkers. The manual gives each
    one's meaning and default in `docs/reference/settings.md`. `None` leaves a setting unset.
    """

    # When to save.
    every_steps: int | None
    every_epochs: int | None
    every_seconds: float | str | timedelta | None
    at_steps: Iterable[int] | None
    total_steps: int | None
    save_final: bool
    signals: Iterable[str | Signals] | None
    stop_after_seconds: float | str | timedelta | None
    max_overhead: float | str | None

    # What to keep.
    keep_last: int | None
    keep_best: int | None
    keep_every_steps: int | None
    keep_every_seconds: float | str | timedelta | None
    keep_full_last: int | None
    best_metric: str | None
    best_mode: Literal["min", "max"] | None
    on_existing: Literal["refuse", "skip", "replace"]
    on_nan: Literal["stop", "flag", "refuse", "ignore"]

    # Where to start.
    resume: int | StrPath
    init_from: StrPath | None
    accept_changes: Iterable[str] | None
    keep_live: Iterable[str] | None
    on_world_change: Literal["refuse", "reshard"]

    # What to write, and how.
    skip: Iterable[str] | None
    trainable_only: bool
    export: Literal["bf16", "f16", "none"] | None
    export_every_steps: int | None
    name: str
    pointer: str | None
    mode: Literal["async", "sync", "overlap"]
    max_staging_bytes: int | str | None
    max_shard_bytes: int | str
    threads: int | None
    commit: Literal["auto", "rename", "marker"]
    verify: Literal["fast", "sha256"]
    mirror: str | None
    spread_writes: bool
    timeout_seconds: float | str | timedelta
    quiet: bool

    # The fast tier.
    local_dir: StrPath | None
    local_every_steps: int | None
    local_every_seconds: float | str | timedelta | None
    local_copies: int | None


def read_settings(file: StrPath) -> dict[str, Any]:
    """Reads settings from a JSON file.

    ```python
    checkpoints = stepkeep.Checkpointer("runs/lm", **stepkeep.read_settings("checkpoints.json"))
    ```

    Args:
        file: A file with one JSON object. It may have comments and trailing commas.

    Returns:
        The keys that the file has, as keyword arguments for `Checkpointer`, `StepkeepCheckpoint`
            or `configure_checkpoints`.

    Raises:
        InvalidSettingError: The file cannot be read, or has an unknown key or a bad value.
    """
    text = c_char_p()
    raise_if(abi.read_settings(os.fsencode(file), text))
    return dict(json.loads(text.value or b""))


def effective_settings(given: bytes) -> dict[str, Any]:
    """Every setting as the library would take it, after STEPKEEP_SET."""
    text = c_char_p()
    raise_if(abi.effective_settings(None, given, text))
    return dict(json.loads(text.value or b""))


class Inspection(NamedTuple):
    """What the library makes of settings that a trainer has yet to complete."""

    has_trigger: bool
    prunes: bool
    best_metric: str


def reusable(settings: Settings) -> Settings:
    """A copy that can be read more than once."""
    return cast(Settings, {key: arguments.reusable(each) for key, each in settings.items()})


def inspect_settings(settings: Settings) -> Inspection:
    text = c_char_p()
    raise_if(abi.inspect_settings(arguments.settings(settings), text))
    return Inspection(**json.loads(text.value or b""))
