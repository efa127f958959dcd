"""Tables of the names that an adapter uses beyond its trainer's public interface.

`tools/check_private_names.py` fails the lint if an adapter uses such a name that its table lacks.
"""

import dis
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import reduce
from importlib import import_module
from pkgutil import resolve_name
from types import FunctionType
from typing import Any

from packaging.version import Version

from .. import InvalidUseError


class Names:
    """One row of a table: the names that `holder` must have.

    Args:
        holder: A live object, as in `"trainer.fit_loop"`; a class, as in `"peft:PeftModel"`; or a
            module, as in `"peft.mapping"`. A leading `.` stands for the trainer's package. A class
            also has the attributes that its methods assign, which may appear only in training.
        since: The first release of the trainer's package to which the row applies.
        before: The first release to which it no longer applies.
        when: Given the trainer, says whether this run needs the row. By default, every run does.
    """

    def __init__(
        self,
        holder: str,
        *names: str,
        since: str | None = None,
        before: str | None = None,
        when: Callable[[Any], bool] = lambda _: True,
    ) -> None:
        self.holder, self.names, self.when = holder, names, when
        self._since, self._before = since, before

    def applies_to(self, version: str) -> bool:
        has_begun = self._since is None or not _is_older(version, self._since)
        return has_begun and (self._before is None or _is_older(version, self._before))


@dataclass(frozen=True)
class NameTable:
    """The `rows` of one trainer, whose `package` is supported from the release `oldest` on."""

    title: str
    package: str
    oldest: str
    rows: Sequence[Names]

    @property
    def version(self) -> str:
        return str(import_module(self.package).__version__)

    def installed_rows(self) -> list[Names]:
        version = self.version
        return [row for row in self.rows if row.applies_to(version)]

    def declares(self, holder: str, name: str) -> bool:
        """Whether the installed release must have `name`. Adapters branch on this and not on
        `hasattr`, which would take a renamed name for an older release."""
        return any(row.holder == holder and name in row.names for row in self.installed_rows())

    def check(self, trainer: Any) -> None:
        """Raises InvalidUseError if the release is too old, or lacks a name that this run needs."""
        if _is_older(self.version, self.oldest):
            raise InvalidUseError(
                f"stepkeep needs {self.title} {self.oldest} or later, and this is {self.version}"
            )
        for row in self.installed_rows():
            if row.when(trainer):
                self._check_row(row, trainer)

    def check_holder(self, holder: str) -> None:
        """Checks the rows of one class or module, for a call that has no trainer."""
        for row in self.installed_rows():
            if row.holder == holder:
                self._check_row(row, None)

    def find_holder(self, row: Names, trainer: Any) -> object:
        """Returns None if the holder itself is missing."""
        first, *rest = row.holder.split(".")
        try:
            if first == "trainer":
                return reduce(getattr, rest, trainer)
            return resolve_name(self._full_name(row))
        except (AttributeError, ImportError):
            return None

    def _full_name(self, row: Names) -> str:
        return self.package + row.holder if row.holder.startswith(".") else row.holder

    def _check_row(self, row: Names, trainer: Any) -> None:
        holder = self.find_holder(row, trainer)
        for name in row.names:
            if holder is None or not _has(holder, name):
                path = f"{self._full_name(row).replace(':', '.')}.{name}"
                raise InvalidUseError(
                    f"stepkeep does not work with {self._release_of(row)}, which lacks `{path}`. "
                    "Install one of the versions that the manual lists, or upgrade stepkeep"
                )

    def _release_of(self, row: Names) -> str:
        package = row.holder.partition(":")[0].partition(".")[0]
        if package in ("", "trainer"):
            return f"{self.title} {self.version}"
        return f"{package} {sys.modules[package].__version__}"


def _is_older(version: str, other: str) -> bool:
    """A pre-release counts as its release."""
    return Version(version).release < Version(other).release


def _has(holder: object, name: str) -> bool:
    if hasattr(holder, name):
        return True
    return isinstance(holder, type) and any(_assigns(each, name) for each in methods_of(holder))


def _assigns(method: FunctionType, name: str) -> bool:
    return name in method.__code__.co_names and any(
        each.opname == "STORE_ATTR" and each.argval == name for each in dis.get_instructions(method)
    )


def methods_of(kind: type) -> Iterator[FunctionType]:
    """Yields the functions of a class and its bases, and those that decorators have wrapped."""
    left = [member for base in kind.__mro__ for member in vars(base).values()]
    seen = set()
    while left:
        if type(method := left.pop()) is FunctionType and method not in seen:
            seen.add(method)
            yield method
            for cell in method.__closure__ or ():
                with suppress(ValueError):  # The cell is empty.
                    left.append(cell.cell_contents)
