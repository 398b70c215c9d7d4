"""Notices how a process ends, in time for it to report, and whether that broke its training off."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import ast
import atexit
import functools
import linecache
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterable
from contextlib import suppress
from types import CodeType, FrameType, ModuleType
from typing import Any, NoReturn

from gradproof._torch.patches import OnImport, Patch
from gradproof.source import files
from gradproof.source.tracebacks import format_without_us

Stack = Iterable[tuple[FrameType, int]]


class Endings:
    """Calls `on_end` when the process is about to go, perhaps more than once."""

    def __init__(self, on_end: Callable[[], None]) -> None:
        self._on_end = on_end
        self._older_error = getattr(sys, "last_value", None)
        self._set_handler, self._get_handler = _signal.signal, _signal.getsignal
        self._handler: Any = self._get_handler(signal.SIGTERM)  # as the script sees it
        self._is_armed = False
        self._forget()

    def _forget(self) -> None:
        self.error: BaseException | None = None  # the exception that ended the script
        self.failure: str | None = None  # the same for the report, or a failing exit code
        self._signalled: str | None = None
        self._left_loop: str | None = None
        self._crash: str | None = None  # of a thread; forgiven if the training goes on
        self._lines: dict[CodeType, int] = {}  # the stack at the latest step
        self._thread: int | None = None  # the one that made it

    @property
    def broken_off(self) -> str | None:
        return self._signalled or self._crash or self._left_loop

    @property
    def was_cut_off(self) -> bool:
        """It did not choose to end."""
        return bool(self._signalled or self._crash)

    def install(self) -> None:
        atexit.register(self.end)
        Patch(os, "_exit", self._exit_at_once).apply()
        Patch(sys, "exit", self._exit).apply()
        Patch(threading, "excepthook", self._thread_failed).apply()
        Patch(_signal, "signal", lambda _: self._signal).apply()
        Patch(_signal, "getsignal", lambda _: self._getsignal).apply()
        OnImport("concurrent.futures", self._watch_futures)

    def arm(self) -> None:
        """Report on SIGTERM too. Only for a process that trains: others should die at once."""
        if not self._is_armed and threading.current_thread() is threading.main_thread():
            self._is_armed = True
            self._signal(signal.SIGTERM, self._handler)

    def forked(self) -> None:
        self._forget()
        self._is_armed = False
        self._signal(signal.SIGTERM, self._handler)

    def stepped(self, is_early: bool) -> None:
        """After the first steps, an exit is one of the usual ways for a training loop to end."""
        stack = traceback.walk_stack(sys._getframe()) if is_early else ()
        self._lines = {frame.f_code: line for frame, line in stack}
        self._thread = threading.get_ident()
        self._crash = None
        self.forget_exit()

    def forget_exit(self) -> None:
        """The script has caught its own `sys.exit`, if it called that."""
        self.error = self.failure = self._left_loop = None

    def raised(self, error: BaseException) -> None:
        """This exception has ended the script."""
        if isinstance(error, SystemExit):
            self._leaving(error.code, traceback.walk_tb(error.__traceback__))
        elif isinstance(error, KeyboardInterrupt):
            self._signalled = "the run was interrupted by SIGINT"
        else:
            self.error, self.failure = error, format_without_us(error)

    def end(self) -> None:
        uncaught = getattr(sys, "last_value", None)
        if uncaught is not self._older_error and uncaught is not None and self.error is None:
            self.raised(uncaught)
        self._on_end()

    def _leaving(self, code: object, stack: Stack) -> None:
        if code not in (None, 0):
            self.failure = self.failure or f"SystemExit: {code}\n"
        elif where := _in_training_loop(stack, self._lines):
            self._left_loop = f"the script left its training loop by exiting, at {where}"

    def _exit(self, original: Callable[..., NoReturn]) -> Callable[..., NoReturn]:
        @functools.wraps(original)
        def exit(code: Any = None, /) -> NoReturn:
            error = sys.exception()  # `mp.spawn` and its like catch a crash, and exit with 1
            if threading.current_thread() is threading.main_thread():
                if code and isinstance(error, Exception):
                    self.raised(error)
                self._leaving(code, traceback.walk_stack(sys._getframe()))
            original(code)

        return exit

    def _exit_at_once(self, original: Callable[[int], NoReturn]) -> Callable[[int], NoReturn]:
        @functools.wraps(original)
        def _exit(status: int) -> NoReturn:
            try:
                if not status:
                    self.error = self.failure = None
                self._leaving(status, traceback.walk_stack(sys._getframe()))
                self.end()
            finally:
                original(status)

        return _exit

    def _thread_failed(self, original: Callable[[Any], None]) -> Callable[[Any], None]:
        def excepthook(arguments: Any) -> None:
            self._lost_thread(arguments.exc_value)
            original(arguments)

        return excepthook

    def _watch_futures(self, futures: ModuleType) -> None:
        """A pool keeps a thread's crash to itself until somebody asks for the result."""

        def wrap(original: Callable[..., None]) -> Callable[..., None]:
            def set_exception(future: Any, exception: BaseException | None) -> None:
                if threading.get_ident() == self._thread:
                    self._lost_thread(exception)
                original(future, exception)

            return set_exception

        Patch(futures.Future, "set_exception", wrap).apply()

    def _lost_thread(self, error: BaseException | None) -> None:
        if isinstance(error, Exception):
            which = "the training thread" if threading.get_ident() == self._thread else "a thread"
            reason = f"{type(error).__name__}: {error}".splitlines()[0]
            self._crash = self._crash or f"{which} crashed with {reason}"

    def _signal(self, number: int, handler: Any) -> Any:
        """The script sees only its own handlers: Lightning would call ours, and so be killed."""
        if number != signal.SIGTERM:
            return self._set_handler(number, handler)
        is_heard = callable(handler) or (self._is_armed and handler == signal.SIG_DFL)
        if handler is not None:  # else compiled code has set one, which stays
            self._set_handler(number, self._terminated if is_heard else handler)
        previous, self._handler = self._handler, handler
        return previous

    def _getsignal(self, number: int) -> Any:
        return self._handler if number == signal.SIGTERM else self._get_handler(number)

    def _terminated(self, number: int, frame: FrameType | None) -> None:
        self._signalled = "the run was interrupted by SIGTERM"
        if callable(self._handler):
            self._handler(number, frame)
            return
        try:
            self.end()
        finally:
            self._set_handler(number, _signal.SIG_DFL)
            os.kill(os.getpid(), number)


def _in_training_loop(stack: Stack, stepped_at: dict[CodeType, int]) -> str | None:
    """The line of this stack, if any, that is in one loop with the latest step."""
    for frame, line in stack:
        file, step = frame.f_code.co_filename, stepped_at.get(frame.f_code)
        # The same line means that the exit comes from further in, as with `sys.exit(train())`.
        if step not in (None, line) and not file.startswith(files.PACKAGE):
            if any(line in loop and step in loop for loop in _loops(file)):
                return f"{os.path.basename(file)}:{line}"
    return None


def _loops(file: str) -> list[range]:
    with suppress(SyntaxError, ValueError):
        nodes = ast.walk(ast.parse("".join(linecache.getlines(file))))
        loops = [node for node in nodes if isinstance(node, ast.For | ast.AsyncFor | ast.While)]
        return [range(loop.lineno, (loop.body[-1].end_lineno or 0) + 1) for loop in loops]
    return []
