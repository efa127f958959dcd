"""What is data, what is an object to look into, and what is a handle."""

import re
import sys
from collections import deque
from collections.abc import Collection, Iterable
from datetime import date, datetime, timedelta
from enum import Enum
from functools import cache
from pathlib import PosixPath
from types import MemberDescriptorType, NoneType
from typing import Any

from .._codec.arrays import is_instance, local_part
from .._codec.structures import is_composite, is_record
from .assignments import assigned_by, names_in, per_class

ATOMS = frozenset(
    {NoneType, bool, int, float, complex, str, bytes, range, date, datetime, timedelta, PosixPath}
)
CONTAINERS = (dict, list, set, deque, bytearray)
_COMMON_HOLDERS = frozenset({*CONTAINERS, tuple})

# What an adapter looks after, or what only runs the job.
_FRAMEWORKS = re.compile(
    r"(accelerate|datasets|deepspeed|lightning|lightning_fabric|pytorch_lightning|stepkeep"
    r"|tokenizers|torchdata|torch\.(_dynamo|amp|distributed|jit|nn\.modules\.module|nn\.parallel"
    r"|optim\.optimizer|utils\.data)|transformers\.(integrations|(token|train|process)\w*))(\.|$)"
)
_SAVE_AND_LOAD = (
    ("state_dict", "load_state_dict"),
    ("get_extra_state", "set_extra_state"),
    ("on_save_checkpoint", "on_load_checkpoint"),
)
_HANDLE_METHODS = ("close", "flush", "finish", "shutdown", "acquire", "__enter__", "__next__")
_CONNECTIONS = {"_io", "_queue", "_thread", "asyncio", "concurrent", "multiprocessing", "queue"}
_CONNECTIONS |= {"socket", "ssl", "subprocess", "threading"}

# Any name of a token counts, but for those of a tokenizer's.
_SECRET_NAME = re.compile(
    r"secret|passw|credential|cookie|authorization|bearer|webhook|(^|_)auth($|_)"
    r"|(api|access|private|license|wandb|openai|comet|aws)_?key"
    r"|(?<!bos_)(?<!eos_)(?<!pad_)(?<!unk_)(?<!sep_)(?<!cls_)(?<!mask_)(?<!last_)(?<!next_)token$",
    re.IGNORECASE,
)
_SECRET_TEXT = re.compile(
    r"://[^/\s@]+:[^/\s@]+@|[?&][\w-]*(signature|token|sig|key)=|^(Bearer |hf_\w{30}|sk-[\w-]{20})",
    re.IGNORECASE,
)
_IN_SECRET_TEXT = ("://", "=", "bearer ", "hf_", "sk-")  # Each of its matches has one of these.


def is_atom(value: Any) -> bool:
    """Whether it is data that cannot change in place."""
    if type(value) in _COMMON_HOLDERS:
        return False
    return (
        type(value) in ATOMS
        or issubclass(type(value), Enum)
        or any(_is_a(value, *name) for name in _NAMED_ATOMS)
    )


_NAMED_ATOMS = (("numpy", "generic"), ("torch", "dtype"), ("torch", "device"), ("torch", "Size"))


def _is_a(value: Any, module: str, name: str) -> bool:
    """`isinstance` would wake a lazy proxy, or fail on a dead one."""
    return issubclass(type(value), getattr(sys.modules.get(module), name, ()))


def is_module(value: Any) -> bool:
    return _is_a(value, "torch.nn", "Module")


def is_optimizer(value: Any) -> bool:
    return _is_a(value, "torch.optim", "Optimizer")


def is_dataset(value: Any) -> bool:
    """Whether what it holds is examples, and caches of them."""
    return _is_a(value, "torch.utils.data", "Dataset") or any(
        each.__name__ == "LightningDataModule" for each in type(value).__mro__
    )


def is_stream(value: Any) -> bool:
    return _is_a(value, "torch.utils.data", "IterableDataset")


def is_same(first: Any, live: Any) -> bool:
    if first is live:
        return True
    if type(first) is not type(live):
        return False
    if isinstance(first, tuple):
        return len(first) == len(live) and all(map(is_same, first, live))
    return is_atom(first) and bool(first == live)


def is_credential(name: object, value: Any) -> bool:
    """By its name, or by the look of the text."""
    if not isinstance(value, str | bytes):
        return False
    is_named = isinstance(name, str) and _SECRET_NAME.search(name.replace("-", "_"))
    return bool(is_named or (isinstance(value, str) and _SECRET_TEXT.search(value[:4096])))


def has_credentials(values: Collection[Any], names: Iterable[object] = ()) -> bool:
    """As `is_credential` for any of many plain scalars, which have names unless they are in a row."""
    if names:
        return any(map(is_credential, names, values))
    text = " ".join([each for each in values if type(each) is str]).casefold()
    is_suspect = any(part in text for part in _IN_SECRET_TEXT)
    return is_suspect and any(is_credential(None, each) for each in values)


def is_of_a_framework(kind: type) -> bool:
    return bool(_FRAMEWORKS.match(str(kind.__module__)))


def _is_stock_optimizer(kind: type) -> bool:
    return str(kind.__module__).startswith("torch.optim.") and hasattr(kind, "add_param_group")


@per_class
def names_of_frameworks(kind: type) -> frozenset[str]:
    """The attributes that an instance has from a framework's classes among its bases."""
    bases = [each for each in kind.__mro__ if is_of_a_framework(each) or _is_stock_optimizer(each)]
    names = {
        name
        for each in bases
        for name in (*assigned_by(each), *getattr(each, "__annotations__", ()))
    }
    return frozenset(names | {"_opt_called"})  # A scheduler's mark on its optimizer.


@per_class
def names_saved_by(kind: type) -> frozenset[str]:
    """The names in the class's own methods for saving and loading. Such an attribute is left to
    those, which may well restore it to another value than it had."""
    names: set[str] = set()
    for pair in _SAVE_AND_LOAD:
        own = [base for base in kind.__mro__ if not is_of_a_framework(base)]
        methods = [
            [names_in(vars(base).get(name)) for base in own if name in vars(base)] for name in pair
        ]
        if all(methods):
            names.update(*methods[0], *methods[1])
    return frozenset(names)


@per_class
def slots_of(kind: type) -> tuple[str, ...]:
    members = (each for base in kind.__mro__ for each in vars(base).items())
    return tuple(name for name, each in members if isinstance(each, MemberDescriptorType))


def members_of(value: Any) -> dict[str, Any]:
    names = slots_of(type(value))
    slots = {name: getattr(value, name) for name in names if hasattr(value, name)}
    return slots | getattr(value, "__dict__", {})


@per_class
def is_plain_class(kind: type) -> bool:
    """Whether its instances are their attributes, so that one can be made without calling it."""
    is_python = all("__new__" not in vars(each) for each in kind.__mro__[:-1])
    package = str(kind.__module__).partition(".")[0]
    is_own = package not in sys.stdlib_module_names and not is_of_a_framework(kind)
    return is_python and is_own and not hasattr(kind, "__del__")


def has_state_dict(value: Any) -> bool:
    """Those that a framework's base class declares are for its adapter to call."""
    if _is_a(value, "torch.amp", "GradScaler"):
        return True
    declaring = [each for each in type(value).__mro__ if "state_dict" in vars(each)]
    is_declared = bool(declaring) and not is_of_a_framework(declaring[-1])
    return is_declared and hasattr(type(value), "load_state_dict")


def can_enter(value: Any) -> bool:
    """Whether it is an object whose attributes may be state, as those of a file are not."""
    kind = type(value)
    if is_module(value) or _is_a(value, "torch.amp", "GradScaler"):
        return True
    if is_record(kind) and not is_of_a_framework(kind):
        return True
    package = str(kind.__module__).partition(".")[0]
    if package in sys.stdlib_module_names or is_of_a_framework(kind) or isinstance(value, type):
        return False
    if has_state_dict(value):
        return True
    if is_stream(value) or any(hasattr(kind, name) for name in _HANDLE_METHODS):
        return False
    return not (_is_installed(package) and any(map(_is_connection, members_of(value).values())))


@cache
def _is_installed(package: str) -> bool:
    return "-packages/" in str(getattr(sys.modules.get(package), "__file__", ""))


def _is_connection(value: Any) -> bool:
    return str(type(value).__module__).partition(".")[0] in _CONNECTIONS


def is_borrowed(array: Any) -> bool:
    """Whether it has no values of its own: it is lazy, a view of a parameter, or freed, as under FSDP."""
    if not _is_a(array, "torch", "Tensor") or is_composite(array) or array.is_nested:
        return False
    if sys.modules["torch"].nn.parameter.is_lazy(array):
        return True
    local = local_part(array)
    if not sys.modules["torch"]._C._has_storage(local) or _is_a(
        local._base, "torch.nn", "Parameter"
    ):
        return True
    reach = sum((size - 1) * step for size, step in zip(local.shape, local.stride(), strict=True))
    needed = (local.storage_offset() + reach + 1) * local.element_size()
    return bool(local.numel() and local.untyped_storage().nbytes() < needed)


def is_mapped_or_fixed(array: Any) -> bool:
    """Whether it is a file's contents, or cannot change."""
    return is_instance(array, "numpy", "memmap") or (
        is_instance(array, "numpy", "ndarray") and not array.flags.writeable
    )
