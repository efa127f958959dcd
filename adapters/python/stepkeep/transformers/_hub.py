"""A push uploads `output_dir`, but for the Trainer's own checkpoints. This leaves out the run's."""

import glob
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from transformers import trainer

from .. import Settings
from .._codec import arguments
from .._run.settings import effective_settings
from ..loader._patching import swapped, wrapped
from ._names import NAMES


@contextmanager
def not_uploading(output_dir: Path, dir: Path, settings: Settings) -> Iterator[None]:
    patterns = _patterns(output_dir.resolve(), dir.resolve(), settings)

    def upload(original: Callable[..., Any], **options: Any) -> Any:
        if "ignore_patterns" in options:  # The upload of one checkpoint has none.
            options["ignore_patterns"] = [*options["ignore_patterns"], *patterns]
        return original(**options)

    if NAMES.declares(".trainer", "upload_folder"):
        with wrapped(trainer, "upload_folder", upload):
            yield
    else:
        api = vars(trainer)["hf_api"]()
        with wrapped(api, "upload_folder", upload), swapped(trainer, "hf_api", lambda: api):
            yield


def _patterns(output_dir: Path, dir: Path, given: Settings) -> list[str]:
    if not dir.is_relative_to(output_dir):
        return []
    if dir != output_dir:
        return [f"{glob.escape(str(dir.relative_to(output_dir)))}/*"]
    settings = effective_settings(arguments.settings({**given, "dir": dir}))
    # By pattern, as the upload lists the files later, in the background.
    steps = re.sub(r"\{.*?\}", "[0-9]*", glob.escape(settings["name"]))
    tagged = [glob.escape(each.parent.name) for each in dir.glob("*/manifest.json")]
    folders = [steps, *tagged, "set-aside", "exports", "run-*"]
    return [".stepkeep-*", *(f"{each}/*" for each in folders), settings["pointer"] or ".stepkeep-*"]
