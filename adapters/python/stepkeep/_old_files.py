"""Reads old files. Each is checked first, and no code from one is run."""

import argparse
import hashlib
import json
import pickle
import re
import zipfile
from collections import defaultdict
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from datetime import date, datetime, timedelta, timezone
from pathlib import Path, PosixPath
from types import SimpleNamespace
from typing import Any, Self

import numpy as np
import safetensors
import torch

from . import ChecksumMismatchError, FileListMismatchError, MalformedError, UnsupportedError

_TEXT_LIMIT = 100_000_000
_NUMPY_MAKERS = (np.zeros(1).__reduce__()[0], np.float64().__reduce__()[0])
_NUMPY_DTYPES = "?bBhHiIlLefdU"

# Beyond torch's own list: NumPy's generator state and numbers, and what configs often hold.
_ALLOWED: list[Any] = [
    *(argparse.Namespace, SimpleNamespace, torch.torch_version.TorchVersion),
    *(date, datetime, timedelta, timezone),
    (PosixPath, "pathlib.PosixPath"),
    (PosixPath, "pathlib._local.PosixPath"),
    np.dtype,
    np.ndarray,
    *(type(np.dtype(code)) for code in _NUMPY_DTYPES),
    *(
        (maker, f"numpy.{core}.multiarray.{getattr(maker, '__name__', '')}")
        for maker in _NUMPY_MAKERS
        for core in ("core", "_core")
    ),
]


class Record:
    """A dict from an old file, whose faults name that file."""

    def __init__(self, path: Path, fields: object) -> None:
        if not isinstance(fields, dict):
            raise MalformedError(f"{path} holds a {type(fields).__name__} where a dict belongs")
        self.path = path
        self.fields: dict[Any, Any] = fields
        self._asked: set[str] = set()

    def get(self, key: str, kind: type = object) -> Any:
        """None if it is absent."""
        self._asked.add(key)
        value = self.fields.get(key)
        if value is not None and not isinstance(value, kind):
            raise MalformedError(
                f"{self.path} has a {type(value).__name__} as {key!r}, not a {kind.__name__}"
            )
        return value

    def need(self, key: str, kind: type = object) -> Any:
        if (value := self.get(key, kind)) is None:
            raise MalformedError(f"{self.path} lacks {key!r}")
        return value

    def unread(self) -> dict[str, Any]:
        """The fields that nobody has asked for."""
        rest = {key: value for key, value in self.fields.items() if key not in self._asked}
        return {str(key): value for key, value in rest.items() if value is not None}


class Inert:
    """Stands in for an object of a class that is not allowed. It holds the object's data."""

    class_name = ""
    arguments: tuple[Any, ...] = ()
    state: Any = None

    def __new__(cls, *arguments: Any) -> Self:
        self = super().__new__(cls)
        self.arguments = arguments
        return self

    def __setstate__(self, state: Any) -> None:
        self.state = state


def _stand_ins(path: Path) -> list[Any]:
    """torch still refuses the names of `os`, `sys` and the like."""
    names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
    others = (name for name in names if not name.startswith(("numpy.", "torch._")))
    return [(type("Inert", (Inert,), {"class_name": name}), name) for name in others]


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Parsers raise errors of many kinds, few of which name the file."""
    if not path.is_file():
        raise FileListMismatchError(f"{path} is missing")
    try:
        yield
    except (PermissionError, ChecksumMismatchError, UnsupportedError):
        raise
    except Exception as error:
        raise MalformedError(f"{path} is damaged: {error or type(error).__name__}") from error


def read_text(path: Path) -> str:
    with reading(path):
        if path.stat().st_size > _TEXT_LIMIT:
            raise ValueError(f"it has more than {_TEXT_LIMIT:,} bytes")
        return path.read_text("utf-8-sig").strip()


def read_json(path: Path) -> Any:
    text = read_text(path)
    with reading(path):
        return json.loads(text)


def allowed_classes() -> AbstractContextManager[None]:
    return torch.serialization.safe_globals(_ALLOWED)


def read_pickle(path: Path) -> Record:
    with reading(path), allowed_classes():
        if is_archive := zipfile.is_zipfile(path):
            check_archive(path)
        try:
            with torch.serialization.safe_globals(_stand_ins(path) if is_archive else []):
                fields = torch.load(path, map_location="cpu", weights_only=True, mmap=is_archive)
        except pickle.UnpicklingError as error:
            # torch's own text advises weights_only=False.
            if (named := re.search(r"(?:GLOBAL |but got <class ')([^\s']+)", str(error))) is None:
                raise ValueError("it is no pickle of plain data and tensors") from error
            raise UnsupportedError(
                f"{path} was not loaded, as it would run {named[1]}. If you trust the file, load "
                "it in your own program, and save a copy with plain values in that object's place"
            ) from error
    return Record(path, fields)


def check_archive(path: Path) -> None:
    """torch.save records a CRC for each part, unless told not to, and torch.load ignores it."""
    with zipfile.ZipFile(path) as archive:
        for entry in archive.infolist():
            if entry.CRC != 0:
                with archive.open(entry) as part:
                    while part.read(1 << 20):
                        pass


def check_size(path: Path, recorded: int) -> None:
    with reading(path):
        size = path.stat().st_size
    if size != recorded:
        raise ChecksumMismatchError(f"{path} has {size} bytes, but was saved with {recorded}")


def check_sha256(path: Path, recorded: object) -> None:
    with reading(path), path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    if digest != str(recorded).lower():
        raise ChecksumMismatchError(f"{path} has SHA-256 {digest}, but was saved with {recorded}")


def inside(folder: Path, name: object, listed_by: Path) -> Path:
    path = Path(str(name))
    if path.is_absolute() or ".." in path.parts:
        raise MalformedError(f"{listed_by} lists {name!r}, which lies outside its folder")
    return folder / path


def read_weights(path: Path) -> dict[str, Any]:
    """From a safetensors file, a pickled state dict, or an index of either."""
    if path.suffix == ".json":
        return _read_shards(path)
    if path.suffix != ".safetensors":
        return read_pickle(path).fields
    with reading(path), safetensors.safe_open(path, "pt") as file:
        weights = {name: file.get_tensor(name) for name in file.offset_keys()}
        # save_model stores a tied tensor once, and maps its other names to that one.
        ties = (file.metadata() or {}).items()
    return weights | {name: weights[stored] for name, stored in ties if stored in weights}


def _read_shards(index: Path) -> dict[str, Any]:
    names_by_shard = defaultdict(list)
    for name, shard in Record(index, read_json(index)).need("weight_map", dict).items():
        names_by_shard[inside(index.parent, shard, index)].append(name)
    weights: dict[str, Any] = {}
    for shard, names in names_by_shard.items():
        if shard.suffix == ".json":
            raise MalformedError(f"{index} lists {shard.name}, which is no shard")
        record = Record(shard, read_weights(shard))
        weights |= {name: record.need(name) for name in names}
    return weights
