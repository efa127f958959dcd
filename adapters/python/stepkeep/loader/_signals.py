"""Keeps workers alive through a preemption.

A scheduler signals every process of a job. torch raises in the trainer as soon as a worker dies,
which would be before the trainer has finished its step and saved.
"""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from multiprocessing import resource_tracker
from typing import Any

# All that the setting `signals` allows, but for SIGTERM.
_WARNINGS = [
    signal.Signals[f"SIG{name}"] for name in ("HUP", "INT", "QUIT", "USR1", "USR2", "ALRM", "XCPU")
]


@contextmanager
def starting_workers(loader: Any) -> Iterator[None]:
    """Workers that start inside have the signals blocked. A spawned one takes seconds to reach
    `_start_worker`, and by then has threads, such as NumPy's, whose masks cannot be changed."""
    method = (
        loader.num_workers
        and (loader.multiprocessing_context or multiprocessing).get_start_method()
    )
    if method == "spawn":
        resource_tracker.ensure_running()  # Its launch unblocks SIGTERM in older Pythons.
    blocked = {signal.SIGTERM, *_WARNINGS} - {signal.SIGINT}  # Ctrl-C must end a start that hangs.
    # A fork server would hand the mask to all of its later children.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, blocked if method in ("fork", "spawn") else ())
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def shielded(users_init: Callable[[int], None] | None) -> Callable[[int], None]:
    """The `worker_init_fn` for a worker that outlives a signal to the whole job."""
    is_shielded = isinstance(users_init, partial) and users_init.func is _start_worker
    return users_init if users_init and is_shielded else partial(_start_worker, users_init)


def _start_worker(users_init: Callable[[int], None] | None, worker: int) -> None:
    """A worker still ends when its trainer tells it to, or is gone."""
    for number in _WARNINGS:
        signal.signal(number, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _WARNINGS)
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    threading.Thread(target=_end_when_the_trainer_says, daemon=True).start()
    if users_init is not None:
        users_init(worker)


def _end_when_the_trainer_says() -> None:
    trainer = multiprocessing.parent_process()  # Not the parent, if that is a fork server.
    assert trainer is not None
    # Only sigwaitinfo tells who sent a signal.
    while signal.sigwaitinfo([signal.SIGTERM]).si_pid != trainer.pid:
        pass
    os._exit(0)
