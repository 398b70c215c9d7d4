"""Ends a process that is no longer needed: it may unwind for a moment, flushes, and stands still.

It never exits by itself. Its parent would take that for the end of the training, and a shell script
would go on to its next line.
"""

from __future__ import annotations

import _thread
import ctypes
import gc
import io
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn

from gradproof._torch.patches import Patch

GRACE = 2.0  # seconds for the script's `finally` blocks and exit handlers


class Stop(KeyboardInterrupt, SystemExit):
    """Scripts take it for Ctrl-C. Python and its process pools let it pass without a traceback."""


class Stopper:
    """Stops this process. `on_parked` is called once it can be killed without loss."""

    def __init__(self, on_parked: Callable[[], None], wait: Callable[[], NoReturn]) -> None:
        self._on_parked, self._wait = on_parked, wait
        self._interrupted: set[int] = set()
        self.has_begun = False

    def interrupt(self) -> None:
        """Raise `Stop`, once in each thread."""
        if not self.has_begun:
            self.has_begun = True
            _thread.start_new_thread(self._after_grace, ())
            self._refuse_to_train()
        if threading.get_ident() not in self._interrupted:
            self._interrupted.add(threading.get_ident())
            raise Stop

    def park(self) -> NoReturn:
        self.has_begun = True
        self._settle()
        while True:
            with suppress(BaseException):  # a signal handler of the script's has raised
                self._wait()

    def _after_grace(self) -> None:
        time.sleep(GRACE)
        self._settle()
        self._wait()

    def _settle(self) -> None:
        flush_files()
        self._on_parked()

    def _refuse_to_train(self) -> None:
        """A bare `except` swallows the stop, and a second thread has not heard of it."""
        from torch.optim.optimizer import register_optimizer_step_pre_hook

        from gradproof._torch import private

        def refuse(*args: Any, **kwargs: Any) -> NoReturn:
            self.interrupt()
            self.park()

        register_optimizer_step_pre_hook(refuse)
        if private.ENGINE:
            owner, name = private.ENGINE
            Patch(owner, name, lambda _: refuse).apply()


def flush_files() -> None:
    """What Python and C would do at exit. Objects that a fork has inherited are frozen: skipped."""
    bases = (io.IOBase.__base__ or io.IOBase,)  # the compiled base class is far quicker to test for
    opened = [file for file in gc.get_objects() if issubclass(type(file), bases)]
    flush_streams()
    for file in opened:
        with suppress(Exception):  # closed, or half made
            if file.writable():
                file.flush()
    if sys.platform != "win32":
        ctypes.CDLL(None).fflush(None)


def flush_streams() -> None:
    for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        with suppress(Exception):  # by now it may be closed, or any object at all
            stream.flush()  # type: ignore[union-attr]
