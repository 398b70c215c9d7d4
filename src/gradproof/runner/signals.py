"""The signals that the command gets. None may end it while the user's files are set aside."""

from __future__ import annotations

import os
import select
import signal
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NoReturn

ENDING = ("SIGINT", "SIGTERM", "SIGHUP")
_FOR_CHECKPOINTS = ("SIGUSR1", "SIGUSR2")  # schedulers send these to ask for one
_NUMBERS = [getattr(signal, name) for name in ENDING + _FOR_CHECKPOINTS if hasattr(signal, name)]
_ECHO = 0.25  # seconds for a signal to reach the witness too


@contextmanager
def catching(handle: Callable[[signal.Signals], None]) -> Iterator[None]:
    previous = {}
    if threading.current_thread() is threading.main_thread():
        for number in _NUMBERS:
            if signal.getsignal(number) not in (signal.SIG_IGN, None):  # as under nohup
                previous[number] = signal.signal(number, lambda n, _: handle(signal.Signals(n)))
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


@contextmanager
def witness() -> Iterator[Callable[[], bool]]:
    """Gives a function that tells whether the latest signal was sent to our whole process group.

    Terminals, torchrun and Slurm do that. The program then has the signal already, and a second
    one would break into the handler that saves its checkpoint. An idle child of ours gets it too.
    """
    if not hasattr(os, "fork"):
        yield lambda: True
        return
    (heard, tell), (lifeline, held) = os.pipe(), os.pipe()
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        pid = os.fork()
    if pid == 0:
        os.close(held)
        _bear_witness(tell, lifeline)
    try:
        yield lambda: bool(select.select([heard], [], [], _ECHO)[0] and os.read(heard, 1))
    finally:
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
        for descriptor in (heard, tell, lifeline, held):
            os.close(descriptor)


def _bear_witness(tell: int, lifeline: int) -> NoReturn:
    def note(number: signal.Signals) -> None:
        os.write(tell, b"!")

    try:
        with catching(note):
            os.read(lifeline, 1)  # returns when the command has gone
    finally:
        os._exit(0)
