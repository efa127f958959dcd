"""Paths, some of which are addresses in a bucket."""

import os
from pathlib import Path, PosixPath


class _Address(PosixPath):
    """pathlib would drop one slash of "s3://"."""

    def __str__(self) -> str:
        return super().__str__().replace("s3:/", "s3://", 1)


def is_address(path: "str | os.PathLike[str]") -> bool:
    return os.fspath(path).lower().startswith("s3:/")


def as_path(path: "str | os.PathLike[str]") -> Path:
    return _Address(path) if is_address(path) else Path(path)
