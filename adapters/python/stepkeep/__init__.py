"""Checkpoints for training loops: written in the background, verified, and resumed bit for bit.

- `Checkpointer` saves and resumes a training loop of your own. Start there.
- `stepkeep.lightning.StepkeepCheckpoint` does so for Lightning.
- `stepkeep.transformers.StepkeepTrainer` does so for Hugging Face.
- `Reader` reads tensors out of checkpoints without a model, also while the run is training.
- `Error` is the base class of every exception that stepkeep raises.
"""

from typing import TYPE_CHECKING

from ._binding import abi
from ._binding.errors import (
    AlreadyExistsError,
    BehindError,
    CallbackFailedError,
    ChecksumMismatchError,
    ContractMismatchError,
    Error,
    FileListMismatchError,
    InvalidSettingError,
    InvalidUseError,
    IoError,
    LockedError,
    MalformedError,
    NewerFormatError,
    NoneUsableError,
    NotFoundError,
    RankFailedError,
    RanksDisagreeError,
    StateMismatchError,
    UnhealthyError,
    UnsupportedError,
    WorldMismatchError,
)
from ._binding.events import Event
from ._codec.results import CheckpointInfo, Control, LoadReport, Start
from ._items.sharing import partitioned, per_position, per_rank, replicated
from ._run.callback import Callback
from ._run.callback_list import CallbackList
from ._run.checkpointer import Checkpointer
from ._run.reader import Checkpoint, Reader
from ._run.settings import Settings, read_settings

__version__: str = abi.version().decode()

# ResumableLoader is left out, so that `import *` needs no torch.
__all__ = [
    "AlreadyExistsError",
    "BehindError",
    "Callback",
    "CallbackFailedError",
    "CallbackList",
    "Checkpoint",
    "CheckpointInfo",
    "Checkpointer",
    "ChecksumMismatchError",
    "ContractMismatchError",
    "Control",
    "Error",
    "Event",
    "FileListMismatchError",
    "InvalidSettingError",
    "InvalidUseError",
    "IoError",
    "LoadReport",
    "LockedError",
    "MalformedError",
    "NewerFormatError",
    "NoneUsableError",
    "NotFoundError",
    "RankFailedError",
    "RanksDisagreeError",
    "Reader",
    "Settings",
    "Start",
    "StateMismatchError",
    "UnhealthyError",
    "UnsupportedError",
    "WorldMismatchError",
    "partitioned",
    "per_position",
    "per_rank",
    "read_settings",
    "replicated",
]

if TYPE_CHECKING:
    from .loader import ResumableLoader as ResumableLoader
else:

    def __getattr__(name: str) -> object:
        if name != "ResumableLoader":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from .loader import ResumableLoader

        return ResumableLoader
