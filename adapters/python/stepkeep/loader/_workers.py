"""Keeps workers alive through a preemption.

A scheduler signals every process of a job. torch raises in the trainer as soon as a worker dies,
which would be before the trainer has finished its step and saved.
"""

import os
import signal
import threading
from collections.abc import Callable

_WARNINGS = (signal.SIGHUP, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2)


def start_worker(users_init: Callable[[int], None] | None, worker: int) -> None:
    """A worker still ends when its trainer tells it to, or is gone."""
    for number in _WARNINGS:
        signal.signal(number, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    threading.Thread(target=_end_when_the_trainer_says, daemon=True).start()
    if users_init is not None:
        users_init(worker)


def _end_when_the_trainer_says() -> None:
    # Only sigwaitinfo tells who sent a signal.
    while signal.sigwaitinfo([signal.SIGTERM]).si_pid != os.getppid():
        pass
    os._exit(0)
