"""Checkpoints for training loops: written in the background, verified, and resumed bit for bit.

- `Checkpointer` saves and resumes a training loop of your own. Start there.
- `stepkeep.lightning.StepkeepCheckpoint` does so for Lightning.
- `stepkeep.transformers.StepkeepTrainer` does so for Hugging Face.
- `Reader` reads tensors out of checkpoints without a model, also while the run is training.
- `Error` is the base class of every exception that stepkeep raises.

**Values that can be saved.** There is no pickle. A value comes back with its type, or is refused
with its path: by `track` if it is there already, and otherwise by the save.

| Type | In `<item>.json` |
| --- | --- |
| `None`, `bool`, `int`, `float`, `str`, `list`, `dict` | As they are, where JSON can hold them |
| Integers past 64 bits, infinities and NaN | `{"$int": "0x..."}`, `{"$float": "inf"}` |
| A dict with a key that is not text, or starts with `$` | `{"$dict": [[key, value], ...]}` |
| `tuple`, `set`, `frozenset`, `complex`, `range` | `{"$tuple": [...]}` and so on |
| `bytes`, `bytearray`, text with lone surrogates | `$bytes`, `$bytearray`, `$str`, in base64 |
| `OrderedDict`, `Counter`, `deque`, `Path` | `$ordered_dict`, `$counter`, `$deque`, `$path` |
| A `defaultdict` of a built-in type; NumPy scalars | `$default_dict`; `$numpy` |
| torch's `Size`, `dtype` and `device` | `$torch_size`, `$torch_dtype`, `$torch_device` |
| `date`, `datetime`, `timedelta` | `$date`, `$datetime`, `$timedelta` |
| 1,024 or more numbers, or tuples of them, in one container | `$numbers`; in a tensor, unless the item may be weights |
| A tensor; another array | `{"$tensor": name}`; `{"$array": name}`, in `<item>.safetensors` |
| The objects below | `{"$object": {"kind": ..., "type": ..., "parts": ...}}` |

A restore imports nothing that a file names, and calls no constructor of yours. So:

- An enum, a named tuple, a dataclass or a `Namespace` gets the class of the live one, or else the
  class of that name which your program has defined.
- An OmegaConf config, a sparse tensor, a generator or a JAX key is rebuilt by its library, which
  your program must have imported.
- A tensor subclass with `__tensor_flatten__`, such as torchao's 8-bit state, gets the class of the
  live one, or one of torch's safe globals.
- A registered pytree, such as optax's state, and an object with `state_dict` inside another, are
  loaded into the live one. That must exist when you call `track`, or the first save is refused.

Quantized, nested, meta and complex128 tensors are refused. Metadata and progress may hold no array,
and nothing that needs a live object. In settings and the contract, an iterator or a range may have
1,000,000 elements.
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
