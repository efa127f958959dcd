"""The one way from the library back into Python.

If a ctypes callback raises, the exception is lost and C reads an undefined result. So ctypes only
ever calls the compiled module `catcher`, which keeps the exception for the library's caller.
"""

import math
import time
from collections.abc import Callable
from ctypes import CFUNCTYPE, c_void_p, cast, py_object, pythonapi
from typing import Any

from . import abi
from .errors import CallbackFailedError, Error, raise_if, take_error

try:
    from . import catcher
except ImportError as error:
    raise ImportError(
        f"{error}. Install stepkeep with pip, or set STEPKEEP_LIBRARY to the library of a build "
        "tree that has STEPKEEP_PYTHON on and has found Python's headers"
    ) from error

__all__ = ["Bridge", "catcher"]

_ERROR_CREATE = cast(abi.error_create, c_void_p).value or 0


class Bridge:
    """Owns callbacks, which may run on any thread. What they raise comes out of `call`."""

    def __init__(self) -> None:
        self._callbacks: list[object] = []
        self._caught: list[BaseException] = []  # The first exception since the last call ended.
        self._loans: list[None] = []  # One for each `release` that is yet to come.
        self.wait_until = math.inf

    def side_bridge(self) -> "Bridge":
        """A bridge for callbacks that must outlive this one's, so keep it and close it yourself.
        What they raise, as on Ctrl-C, comes out of this bridge's `call`."""
        bridge = Bridge()
        bridge._caught = self._caught
        return bridge

    def callback(
        self, function: Callable[..., int | None], arity: int, result: Any = c_void_p
    ) -> int | None:
        """The address of a C function of `arity` pointers, which is valid until `close`.

        If `function` raises, C gets an error, which as a `c_bool` result is true. An `Error` is
        left to the library, which adds the item and the checkpoint to its message.
        """
        wrapped = catcher.wrap(function, self._caught, Error, _ERROR_CREATE)
        callback = CFUNCTYPE(result, *[c_void_p] * arity)(wrapped)
        self._callbacks.append(callback)
        return c_void_p.from_buffer(callback).value  # `cast` would make a reference cycle.

    def check_interrupt(self, _user: int) -> int | None:
        """The callback that ends a wait, once there is an exception to raise or time is up."""
        if not self._caught and time.monotonic() < self.wait_until:
            return None
        error: int = abi.error_create(CallbackFailedError.code, b"it was interrupted")
        return error

    def daemon_safe_interrupt(self) -> tuple[int, int | None]:
        """`check_interrupt` as a C function and its `user`, for a call that may outlast Python."""
        return catcher.check_until_shutdown(), self.callback(self.check_interrupt, 1)

    def lend(self) -> tuple[int, int | None]:
        """A `release` function and its `user`. Until the library calls it, a callback may be running."""
        # It runs no Python code, in which a signal's handler could raise.
        release = CFUNCTYPE(c_void_p, c_void_p)(self._loans.remove)
        self._callbacks.append(release)
        self._loans.append(None)
        return catcher.check_until_shutdown(), c_void_p.from_buffer(release).value

    def call(
        self,
        function: Callable[..., int | None],
        arguments: tuple[object, ...],
        result: list[int | None],
    ) -> None:
        """Calls the library. Raises what Python raised meanwhile, or else the library's error.

        The library's answer is added to the empty list `result`, whenever Ctrl-C comes.
        """
        try:
            answer = catcher.call(function, arguments, result, self._caught)
        except BaseException as raised:
            error = take_error(result[0]) if result and result[0] else None
            # A failure of the library's own is not to be hidden behind the exception.
            if error is not None and not isinstance(error, CallbackFailedError):
                raised.__context__ = raised.__context__ or error
            raise
        raise_if(answer)

    def close(self) -> None:
        """Lets go of the callbacks, and so of all that they refer to, without waiting for `gc`."""
        if self._loans:  # The library has given up on a callback, so they must never be freed.
            pythonapi.Py_IncRef(py_object(self))
        else:
            self._callbacks.clear()
