"""One exception for each of the library's error codes."""

from typing import ClassVar

from . import abi


class Error(Exception):
    """Any failure of stepkeep. `code` is its number in the C interface."""

    code: ClassVar[int]


class InvalidSettingError(Error):
    """An unknown key, a bad value or a contradiction."""

    code = 1


class InvalidUseError(Error):
    """A bad argument, or a call at the wrong moment."""

    code = 2


class UnsupportedError(Error):
    """State that the format cannot hold."""

    code = 3


class IoError(Error, OSError):
    """The system failed; `errno` says how."""

    code = 4


class LockedError(Error):
    """Another writer holds the run folder."""

    code = 5


class NotFoundError(Error):
    """No such checkpoint."""

    code = 6


class AlreadyExistsError(Error):
    """Going on would overwrite something."""

    code = 7


class BehindError(Error):
    """Going on would abandon newer checkpoints."""

    code = 8


class ContractMismatchError(Error):
    """Saved under another contract."""

    code = 9


class StateMismatchError(Error):
    """Items, names, shapes or dtypes differ."""

    code = 10


class ChecksumMismatchError(Error):
    """Damage: changed bytes."""

    code = 11


class FileListMismatchError(Error):
    """Damage: a missing file."""

    code = 12


class MalformedError(Error):
    """Damage: a file breaks its format or a limit."""

    code = 13


class NewerFormatError(Error):
    """Written by a later release."""

    code = 14


class UnhealthyError(Error):
    """The state holds NaN or infinity."""

    code = 15


class NoneUsableError(Error):
    """There are checkpoints, but none to resume from."""

    code = 16


class CallbackFailedError(Error):
    """Your own code failed earlier, and its exception has been raised already."""

    code = 17


class RankFailedError(Error):
    """Another rank has gone silent or left, or the ranks' store has failed."""

    code = 18


class RanksDisagreeError(Error):
    """Their calls, steps, settings, contracts, items or folders differ."""

    code = 19


class WorldMismatchError(Error):
    """Saved by another count of ranks or positions."""

    code = 20


_BY_CODE = {kind.code: kind for kind in Error.__subclasses__()}


def take_error(pointer: int) -> Error:
    """The exception for an error of the library, which is destroyed."""
    kind = _BY_CODE.get(abi.error_code(pointer), Error)
    error = kind(abi.error_message(pointer).decode(errors="backslashreplace"))
    if isinstance(error, IoError):
        error.errno = abi.error_errno(pointer) or None
    abi.error_destroy(pointer)
    return error


def raise_if(pointer: int | None) -> None:
    if pointer:
        raise take_error(pointer)
