"""The one way from the library back into Python.

If a ctypes callback raises, the exception is lost and C reads an undefined result. A `try` in the
callback is not enough: Python raises for a pending signal, such as Ctrl-C, as a function is
entered, before its `try`. So no function is entered. The callback is made of C callables alone,
which note the arguments and resume a generator that is already inside its `try`.
"""

# ruff: noqa: BLE001

import math
import time
from collections.abc import Callable, Iterator
from ctypes import CFUNCTYPE, c_void_p
from functools import partial
from itertools import chain, repeat, starmap
from operator import attrgetter
from typing import Any

from . import abi
from .errors import CallbackFailedError, Error, take_error

_INTERRUPTED = b"it was interrupted"


class _Caught:
    """What Python has raised inside the library, for the caller to get."""

    exception: BaseException | None = None


class Bridge:
    """Serves callbacks of one checkpointer, on one thread at a time."""

    def __init__(self) -> None:
        self._callbacks: list[object] = []
        self._request = BaseException()  # Its __init__ is C code that stores any arguments.
        self._caught = _Caught()
        self._is_open = False
        self.wait_until = math.inf
        self._side_bridges: list[Bridge] = []

    def side_bridge(self) -> "Bridge":
        """For callbacks that may run while this bridge's do. It has no `call` of its own: what they
        raise, as on Ctrl-C, comes out of this bridge's."""
        bridge = Bridge()
        bridge._caught = self._caught
        self._side_bridges.append(bridge)
        return bridge

    def callback(
        self, function: Callable[..., int | None], arity: int, result: Any = c_void_p
    ) -> int | None:
        """A C function of `arity` pointers. If `function` raises, it returns an error."""
        pointers = [c_void_p] * arity
        note = CFUNCTYPE(None, *pointers)(partial(self._request.__init__, function))  # type: ignore[misc]
        # ctypes calls a `restype` that is no C type after the call, and returns what that returns.
        note.restype = partial(next, map(next, map(attrgetter("_answers"), repeat(self))))
        callback = CFUNCTYPE(result, *pointers)(note)
        self._callbacks.append(callback)
        return c_void_p.from_buffer(callback).value  # `cast` would make a reference cycle.

    def check_interrupt(self, _user: int) -> int | None:
        """The callback that ends a wait, once there is an exception to raise or time is up."""
        if self._caught.exception is None and time.monotonic() < self.wait_until:
            return None
        error: int = abi.error_create(CallbackFailedError.code, _INTERRUPTED)
        return error

    def call(
        self,
        function: Callable[..., int | None],
        arguments: tuple[object, ...],
        result: list[int | None],
    ) -> None:
        """Calls the library. Raises what Python raised meanwhile, or else the library's error.

        The library's answer is added to `result`, whenever Ctrl-C comes.
        """
        try:
            if not self._is_open:
                self._open()
            for bridge in self._side_bridges:
                if not bridge._is_open:
                    bridge._open()
            result.extend(starmap(function, [arguments]))  # No bytecode runs in between.
        finally:
            raised, self._caught.exception = self._caught.exception, None
        error = take_error(result[0]) if result[0] else None
        if raised is not None:
            # A failure of the library's own is not to be hidden behind the exception.
            if error is not None and not isinstance(error, CallbackFailedError):
                raised.__context__ = raised.__context__ or error
            raise raised
        if error is not None:
            raise error

    def close(self) -> None:
        """Lets go of the callbacks, and so of all that they refer to, without waiting for `gc`."""
        self._side_bridges.clear()
        self._callbacks.clear()
        self._request.args = ()

    def _open(self) -> None:
        """If the server ends, every later callback of the same call fails."""
        self._request.args = ()
        server = self._serve()
        refusals = map(abi.error_create, repeat(CallbackFailedError.code), repeat(_INTERRUPTED))
        next(server, None)  # First, as a side bridge may be entered at any moment.
        self._answers = chain(server, refusals)

    def _serve(self) -> Iterator[int | None]:
        # The last handler has no call and no loop, which are where Python looks for signals.
        answer = None
        try:
            self._is_open = True
            while True:
                try:
                    yield answer
                except GeneratorExit:
                    return
                except BaseException as exception:  # A signal came while the library ran.
                    if self._caught.exception is None:
                        self._caught.exception = exception
                answer = self._answer(*self._request.args)
        except BaseException as exception:
            self._is_open = False
            if self._caught.exception is None:
                self._caught.exception = exception

    def _answer(self, function: Callable[..., int | None], *arguments: int) -> int | None:
        try:
            return function(*arguments)
        except Error as refusal:  # The library adds the item and the checkpoint to the message.
            code, message = refusal.code, str(refusal)
        except BaseException as exception:
            if self._caught.exception is None:
                self._caught.exception = exception
            code, message = CallbackFailedError.code, repr(exception)
        error: int = abi.error_create(code, message.encode(errors="backslashreplace"))
        return error
