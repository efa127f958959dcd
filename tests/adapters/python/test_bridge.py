"""Exceptions and signals between the library and Python. ctypes stands in for the library."""

import ctypes
import gc
import operator
import os
import shutil
import signal
import subprocess
import sys
import threading
import traceback
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import stepkeep
from stepkeep._binding import abi, catcher
from stepkeep._binding.bridge import Bridge
from stepkeep._binding.errors import take_error

LIBC = ctypes.CDLL(None)


def from_c(bridge, function, result=ctypes.c_void_p):
    """Calls `function` with one pointer, as the library would."""
    return ctypes.CFUNCTYPE(result, ctypes.c_void_p)(bridge.callback(function, 1, result))


def raising(exception):
    def fail(*_):
        raise exception

    return fail


@pytest.fixture
def ctrl_c():
    earlier = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    yield signal.SIGUSR1
    signal.signal(signal.SIGUSR1, earlier)


def test_an_exception_keeps_its_traceback_and_its_context():
    def fail(_):
        try:
            {}["absent"]
        finally:
            raise ValueError("mine")

    bridge = Bridge()
    with pytest.raises(ValueError, match="mine") as failure:
        bridge.call(from_c(bridge, fail), (None,), [])
    assert traceback.extract_tb(failure.value.__traceback__)[-1].name == "fail"
    assert isinstance(failure.value.__context__, KeyError)


@pytest.mark.parametrize(
    ("exception", "kind", "message"),
    [
        (stepkeep.UnsupportedError("a lambda"), stepkeep.UnsupportedError, "a lambda"),
        (stepkeep.NotFoundError("\udcff"), stepkeep.NotFoundError, r"\udcff"),
        (ValueError("mine"), stepkeep.CallbackFailedError, "ValueError('mine')"),
    ],
    ids=["refusal", "surrogate", "other"],
)
def test_the_library_gets_a_code_and_a_message(exception, kind, message):
    bridge = Bridge()
    error = take_error(from_c(bridge, raising(exception))(None))
    assert (type(error), str(error)) == (kind, message)


def test_a_refusal_is_left_to_the_library():
    bridge = Bridge()
    refuse = from_c(bridge, raising(stepkeep.UnsupportedError("a lambda")))
    result = []
    bridge.call(lambda: abi.error_destroy(refuse(None)), (), result)
    assert result == [None]


def test_the_first_exception_is_raised_once_and_shows_the_librarys_own_failure():
    bridge = Bridge()
    callbacks = [from_c(bridge, raising(each)) for each in (ValueError(), KeyError())]

    def library():
        for callback in callbacks:
            abi.error_destroy(callback(None))
        return abi.error_create(stepkeep.IoError.code, b"the disk is full")

    with pytest.raises(ValueError) as failure:
        bridge.call(library, (), [])
    assert isinstance(failure.value.__context__, stepkeep.IoError)
    bridge.call(abi.error_destroy, (None,), [])


def test_ctrl_c_before_a_callback_lets_it_run_and_the_answer_is_recorded(ctrl_c):
    bridge, seen, result = Bridge(), [], []
    # Both are called from C, so the signal is still pending when the callback is entered.
    steps = [getattr(LIBC, "raise"), from_c(bridge, lambda _: seen.append("ran"))]
    answers = map(operator.call, steps, [ctrl_c, 7])
    with pytest.raises(KeyboardInterrupt):
        bridge.call(seen.extend, (answers,), result)
    assert (seen, result) == ([0, "ran", None], [None])


@pytest.mark.parametrize(
    ("base", "raised"), [(stepkeep.IoError, KeyboardInterrupt), (ValueError, ValueError)]
)
def test_ctrl_c_while_an_exception_is_described_still_fails_the_callback(ctrl_c, base, raised):
    class Interrupted(base):
        def __str__(self):
            signal.raise_signal(ctrl_c)
            return "never read"

        __repr__ = __str__

    bridge, result = Bridge(), []
    with pytest.raises(raised):
        bridge.call(from_c(bridge, raising(Interrupted())), (None,), result)
    assert result[0]


def test_a_failed_question_is_answered_with_true():
    bridge = Bridge()
    assert from_c(bridge, raising(ValueError()), ctypes.c_bool)(None) is True


def test_an_exception_on_a_foreign_thread_ends_the_wait_and_reaches_the_caller():
    bridge = Bridge()
    side = bridge.side_bridge()
    start = ctypes.c_void_p(side.callback(raising(exception := ValueError()), 1))
    check = from_c(bridge, bridge.check_interrupt)
    assert check(None) is None
    thread, error = ctypes.c_ulong(), ctypes.c_void_p()
    assert LIBC.pthread_create(ctypes.byref(thread), None, start, None) == 0
    assert LIBC.pthread_join(thread, ctypes.byref(error)) == 0
    assert isinstance(take_error(error.value), stepkeep.CallbackFailedError)
    result = []
    with pytest.raises(ValueError) as failure:
        bridge.call(check, (None,), result)
    assert failure.value is exception
    assert result[0]


def test_callbacks_of_one_bridge_run_at_the_same_time():
    bridge, barrier = Bridge(), threading.Barrier(3, timeout=60)

    def echo(pointer):
        barrier.wait()
        return pointer

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(from_c(bridge, echo), [1, 2, 3])) == [1, 2, 3]


def test_nothing_outlives_a_failed_call_and_the_close():
    class Failure(Exception):
        def __init__(self):
            references.append(weakref.ref(self))

    def fail(_):
        raise Failure

    bridge, references = Bridge(), [weakref.ref(fail)]
    callback = from_c(bridge, fail)
    del fail
    gc.disable()
    try:
        try:
            bridge.call(callback, (None,), [])
        except Failure:
            bridge.close()
        assert [each() for each in references] == [None, None]
    finally:
        gc.enable()


def test_a_library_without_the_compiled_module_says_what_to_do(tmp_path):
    library = shutil.copy(os.environ["STEPKEEP_LIBRARY"], tmp_path)

    def import_package():
        command = [sys.executable, "-c", "import stepkeep"]
        variables = os.environ | {"STEPKEEP_LIBRARY": library}
        return subprocess.run(command, env=variables, capture_output=True, text=True, check=False)

    assert "has found Python's headers" in import_package().stderr
    (tmp_path / "python").symlink_to(Path(catcher.__file__).parent)
    assert import_package().returncode == 0
