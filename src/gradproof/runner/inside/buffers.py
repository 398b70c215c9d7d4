"""Writes out what a process has buffered, since it is going to be killed and not unwound."""

from __future__ import annotations

import ctypes
import gc
import io
import sys
from contextlib import suppress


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
