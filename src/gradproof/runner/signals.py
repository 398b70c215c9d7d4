"""The signals that the command gets. None may end it while the user's files are set aside."""

from __future__ import annotations

import os
import select
import signal
import threading
import warnings
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

ENDING = ("SIGINT", "SIGTERM", "SIGHUP")
SUSPENDING = ("SIGTSTP", "SIGTTIN", "SIGTTOU")
# These can't be caught, or tell of this process itself.
_OWN = "SIGKILL SIGSTOP SIGCHLD SIGURG SIGSEGV SIGBUS SIGFPE SIGILL".split()
_ECHO = 0.25  # seconds for a signal to reach the witness too
_replaced: dict[int, Any] = {}


def name_of(number: int) -> str:
    return next((each.name for each in signal.Signals if each == number), f"signal {number}")


@contextmanager
def catching(handle: Callable[[int], None], only: Container[str] | None = None) -> Iterator[None]:
    """By default every signal that can be caught, unless it is ignored, as under nohup."""
    previous = {}
    if threading.current_thread() is threading.main_thread():
        for number in signal.valid_signals():
            is_wanted = name_of(number) not in _OWN if only is None else name_of(number) in only
            if is_wanted and signal.getsignal(number) not in (signal.SIG_IGN, None):
                previous[number] = signal.signal(number, lambda number, _: handle(number))
                _replaced.setdefault(number, previous[number])
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def release() -> None:
    """A fork that becomes the script must not inherit our handlers."""
    for number, handler in _replaced.items():
        signal.signal(number, handler)


def fork() -> int:
    """Without Python's warning about threads, on which the user could not act."""
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        return os.fork()


@contextmanager
def witness() -> Iterator[Callable[[int], bool]]:
    """Gives a function that tells whether a signal was sent to our whole process group.

    Terminals, torchrun and Slurm do that. The program then has the signal already, and a second
    one would break into the handler that saves its checkpoint. An idle child of ours gets it too.
    """
    if not hasattr(os, "fork"):
        yield lambda _: True
        return
    (heard, tell), (lifeline, held) = os.pipe(), os.pipe()
    pid = fork()
    if pid == 0:
        os.close(held)
        _bear_witness(tell, lifeline)
    echoes: list[int] = []

    def was_broadcast(number: int) -> bool:
        while number not in echoes:
            if not select.select([heard], [], [], _ECHO)[0]:
                return False
            echoes.extend(os.read(heard, 1))
        echoes.remove(number)
        return True

    try:
        yield was_broadcast
    finally:
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
        for descriptor in (heard, tell, lifeline, held):
            os.close(descriptor)


def _bear_witness(tell: int, lifeline: int) -> NoReturn:
    def note(number: int) -> None:
        os.write(tell, bytes([number]))

    try:
        with catching(note):
            os.read(lifeline, 1)  # returns when the command has gone
    finally:
        os._exit(0)
