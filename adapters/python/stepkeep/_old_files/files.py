"""Checks and plain reads, whose faults name their file."""

import hashlib
import json
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from .. import ChecksumMismatchError, FileListMismatchError, MalformedError, UnsupportedError
from .objects import as_state_dict

_TEXT_LIMIT = 100_000_000


class Record:
    """A dict from an old file, whose faults name that file."""

    def __init__(self, path: Path, fields: object) -> None:
        if not isinstance(fields := as_state_dict(fields), dict):
            raise MalformedError(f"{path} holds a {type(fields).__name__} where a dict belongs")
        self.path = path
        self.fields: dict[Any, Any] = fields
        self._asked: set[str] = set()

    def get(self, key: str, kind: type = object) -> Any:
        """The field `key`, which must be a `kind`, or None if it is absent."""
        self._asked.add(key)
        value = self.fields.get(key)
        if kind is dict:
            value = as_state_dict(value)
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


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turns a parser's error, which seldom names the file, into a MalformedError that does."""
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


def check_archive(path: Path) -> None:
    """torch.save records a CRC for each part, unless told not to, and torch.load ignores it. Its
    older format has none."""
    with path.open("rb") as file:
        if file.read(2) != b"PK" and file.tell():
            return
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
