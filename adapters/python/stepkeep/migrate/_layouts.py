"""How each kind of old folder is recognised."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from .. import InvalidUseError
from . import _routines
from ._accelerate import read_accelerate
from ._dcp import read_dcp
from ._deepspeed import read_deepspeed
from ._dictionaries import Keys
from ._old import OldCheckpoint

_ANY_BUT_STAGING = r"(?s)(?!\.|tmp[_-])(?!.*[._-](tmp|partial|incomplete|staging)\b).*"


@dataclass(frozen=True)
class Layout:
    read: Callable[[Path], OldCheckpoint]
    signs: tuple[str, ...]  # Patterns of files that no later layout has.
    published: str = _ANY_BUT_STAGING  # What the names of finished folders match.

    def is_published(self, folder: Path) -> bool:
        return re.fullmatch(self.published, folder.name) is not None


class Layouts:
    def __init__(self, keys: Keys, scratch: Path) -> None:
        self._all = (
            Layout(_routines.interval, ("metadata.pt",), r"\d+"),
            Layout(
                _routines.pretrained, ("trainer_state.pt", "state_summary.json"), r"checkpoint-\d+"
            ),
            Layout(_refuse_trainers, ("trainer_state.json", "training_args.bin")),
            Layout(read_deepspeed, ("*zero_pp_rank_*_optim_states.pt",)),
            Layout(_routines.model_parallel, ("mp_rank_[0-9][0-9]_model_states.pt",)),
            Layout(_routines.pinned_contract, ("training_state.pt", "COMPLETE.json"), r"step-\d+"),
            Layout(_routines.identity, ("training.pt", "complete.json")),
            Layout(read_accelerate, ("random_states_*.pkl", "optimizer.bin")),
            Layout(partial(read_dcp, keys=keys, scratch=scratch), (".metadata", "*.distcp")),
        )

    def of(self, folder: Path) -> Layout | None:
        for layout in self._all:
            if any(path.is_file() for sign in layout.signs for path in folder.glob(sign)):
                return layout
        return None


def _refuse_trainers(folder: Path) -> OldCheckpoint:
    raise InvalidUseError(
        f"{folder} is the Hugging Face Trainer's, and needs no migration: StepkeepTrainer goes on "
        "from it, given the same output_dir or resume_from_checkpoint"
    )
