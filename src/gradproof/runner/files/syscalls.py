"""Tells the keeper of the file calls of any program of a run, on Linux."""

from __future__ import annotations

import functools
import os
import re
import signal
import socket
import struct
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import psutil

from gradproof.runner import signals
from gradproof.runner.files import seccomp
from gradproof.runner.files.keeper import Keeper
from gradproof.runner.files.logs import Chunk

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_HERE, _EXCHANGE, _LONGEST_PATH = -100, 2, 4096  # AT_FDCWD, RENAME_EXCHANGE, PATH_MAX
_OF_ITSELF = re.compile(r"/proc/(?:self|thread-self)/|/dev/(?=fd/)")
_STREAMS = {"/dev/stdout": "/dev/fd/1", "/dev/stderr": "/dev/fd/2"}


class _Caller:
    """Reads the arguments of one held call."""

    def __init__(self, call: seccomp.Call) -> None:
        self.arguments, self._proc = call.arguments, f"/proc/{call.thread}/"

    def read(self, address: int, size: int) -> bytes:
        with open(f"{self._proc}mem", "rb", buffering=0) as memory:
            return os.pread(memory.fileno(), size, address)

    def file(self, position: int) -> str:
        descriptor = struct.unpack("i", struct.pack("I", self.arguments[position] % 2**32))[0]
        return f"{self._proc}cwd" if descriptor == _HERE else f"{self._proc}fd/{descriptor}"

    def path(self, position: int, skip: int = 0) -> str:
        return self._absolute(self._string(position, skip), f"{self._proc}cwd")

    def at(self, position: int) -> str:
        """A folder's descriptor, and a path in that folder."""
        return self._absolute(self._string(position + 1), self.file(position))

    def _string(self, position: int, skip: int = 0) -> str:
        address = self.arguments[position]
        return os.fsdecode(
            address and self.read(address + skip, _LONGEST_PATH).split(b"\0")[0] or b""
        )

    def _absolute(self, name: str, folder: str) -> str:
        name = _STREAMS.get(name, name)
        if match := _OF_ITSELF.match(name):
            return self._proc + name[match.end() :]
        return name if os.path.isabs(name) else os.path.join(os.readlink(folder), name).rstrip("/")

    def buffer(self) -> Chunk:
        return Chunk.of(self.read(*self.arguments[1:3]))

    def buffers(self) -> Chunk:
        vector = self.read(self.arguments[1], 16 * self.arguments[2])
        return Chunk.of(b"".join(self.read(*part) for part in struct.iter_unpack("qq", vector)))

    def bound(self) -> tuple[Any, ...]:
        """A socket that has a name in the file system."""
        family, first = struct.unpack("HB", self.read(self.arguments[1], 3))
        return ("create", self.path(1, skip=2)) if family == socket.AF_UNIX and first else _NOTHING

    def program(self) -> str:
        with open(f"{self._proc}comm", "rb", buffering=0) as name:
            return os.fsdecode(name.read().strip())


class _Syscall(NamedTuple):
    x86_64: int
    aarch64: int | None
    meaning: Callable[[_Caller], tuple[Any, ...]]  # a method of the keeper, and its arguments
    flags_at: int | None = None  # a call with flags is held only if they allow writing


_NOTHING = ("returned",)
_SYSCALLS = {
    "open": _Syscall(2, None, lambda c: ("open", c.path(0), c.arguments[1]), 1),
    "openat": _Syscall(257, 56, lambda c: ("open", c.at(0), c.arguments[2]), 2),
    "openat2": _Syscall(
        437, 437, lambda c: ("open", c.at(0), *struct.unpack("Q", c.read(c.arguments[2], 8)))
    ),
    "creat": _Syscall(85, None, lambda c: ("open", c.path(0), _WRITING)),
    "write": _Syscall(1, 64, lambda c: ("write", c.file(0), c.buffer)),
    "pwrite64": _Syscall(18, 68, lambda c: ("write", c.file(0), c.buffer)),
    "writev": _Syscall(20, 66, lambda c: ("write", c.file(0), c.buffers)),
    "truncate": _Syscall(76, 45, lambda c: ("truncate", c.path(0))),
    "ftruncate": _Syscall(77, 46, lambda c: ("truncate", os.readlink(c.file(0)))),
    "rename": _Syscall(82, None, lambda c: ("rename", c.path(0), c.path(1))),
    "renameat": _Syscall(264, 38, lambda c: ("rename", c.at(0), c.at(2))),
    "renameat2": _Syscall(
        316, 276, lambda c: ("rename", c.at(0), c.at(2), bool(c.arguments[4] & _EXCHANGE))
    ),
    "link": _Syscall(86, None, lambda c: ("link", c.path(0), c.path(1))),
    "linkat": _Syscall(265, 37, lambda c: ("link", c.at(0), c.at(2))),
    "unlink": _Syscall(87, None, lambda c: ("remove", c.path(0))),
    "rmdir": _Syscall(84, None, lambda c: ("remove", c.path(0))),
    "unlinkat": _Syscall(263, 35, lambda c: ("remove", c.at(0))),
    "mkdir": _Syscall(83, None, lambda c: ("create", c.path(0))),
    "mkdirat": _Syscall(258, 34, lambda c: ("create", c.at(0))),
    "mknod": _Syscall(133, None, lambda c: ("create", c.path(0))),
    "mknodat": _Syscall(259, 33, lambda c: ("create", c.at(0))),
    "symlink": _Syscall(88, None, lambda c: ("create", c.path(1))),
    "symlinkat": _Syscall(266, 36, lambda c: ("create", c.at(1))),
    "bind": _Syscall(49, 200, _Caller.bound),
    "chmod": _Syscall(90, None, lambda c: ("touch", c.path(0))),
    "fchmod": _Syscall(91, 52, lambda c: ("touch", os.readlink(c.file(0)))),
    "fchmodat": _Syscall(268, 53, lambda c: ("touch", c.at(0))),
    "fchmodat2": _Syscall(452, 452, lambda c: ("touch", c.at(0))),
    "utime": _Syscall(132, None, lambda c: ("touch", c.path(0))),
    "utimes": _Syscall(235, None, lambda c: ("touch", c.path(0))),
    "utimensat": _Syscall(280, 88, lambda c: ("touch", c.at(0))),
}


@functools.cache
def _by_number() -> dict[int, _Syscall]:
    numbered = ((getattr(call, os.uname().machine), call) for call in _SYSCALLS.values())
    return {number: call for number, call in numbered if number is not None}


class Syscalls:
    """Made before the run's first process, which calls `enter` before it runs the program."""

    def __init__(self, keeper: Keeper) -> None:
        self._keeper, self._listener = keeper, -1
        self._ours, self._theirs = socket.socketpair()
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._thread.start()

    def enter(self) -> None:
        _hand_over(self._theirs)
        self._theirs.close()
        self._ours.close()

    def _serve(self) -> None:
        for listener in socket.recv_fds(self._ours, 1, 1)[1]:
            self._listener = listener
            os.set_inheritable(self._listener, False)
            for call in seccomp.calls_of(self._listener, until=self._ours.fileno()):
                seccomp.answer(self._listener, call, self._hear(call))

    def _hear(self, call: seccomp.Call) -> int:
        caller = _Caller(call)
        try:
            meaning = _by_number()[call.number].meaning(caller)
            program = "" if meaning[0] == "write" else caller.program()
        except (OSError, OverflowError, ValueError, struct.error):  # the call will fail by itself
            return 0
        return self._keeper.hear(call.thread, program, *meaning)

    def close(self, survivors: list[psutil.Process]) -> None:
        """A process that outlives the run can write only while somebody answers its calls."""
        self._theirs.send(b"!")
        self._thread.join()
        self._theirs.close()
        self._ours.close()
        if self._listener >= 0:
            if survivors:
                _answer_in_the_background(self._listener)
            os.close(self._listener)


def _hand_over(channel: socket.socket) -> None:
    tests = {n: call.flags_at and (call.flags_at, _WRITING) for n, call in _by_number().items()}
    listener = seccomp.install({number: test or None for number, test in tests.items()})
    socket.send_fds(channel, [b"!"], [listener])
    os.close(listener)


def _answer_in_the_background(listener: int) -> None:
    if signals.fork() == 0:
        try:
            os.setsid()
            os.chdir("/")
            os.closerange(0, listener)
            os.closerange(listener + 1, os.sysconf("SC_OPEN_MAX"))
            for call in seccomp.calls_of(listener):
                seccomp.answer(listener, call)
        finally:
            os._exit(0)


@functools.cache
def is_available() -> bool:
    """Tried on a fork: old kernels and sandboxes refuse, and so does a run inside another."""
    if os.uname().machine not in seccomp.MACHINES:
        return False
    ours, theirs = socket.socketpair()
    if (pid := signals.fork()) == 0:
        try:
            _hand_over(theirs)
            os.mkdir("/proc")
        finally:
            os._exit(0)
    theirs.close()
    works = False
    for listener in socket.recv_fds(ours, 1, 1)[1]:
        with suppress(OSError, StopIteration):
            call = next(seccomp.calls_of(listener, until=ours.fileno()))
            heard = _by_number()[call.number].meaning(_Caller(call))
            works = heard == ("create", "/proc") and seccomp.answer(listener, call)
        os.close(listener)
    ours.close()
    os.kill(pid, signal.SIGKILL)
    os.waitpid(pid, 0)
    return works
