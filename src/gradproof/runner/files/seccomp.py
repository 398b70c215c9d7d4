"""Has Linux hold chosen system calls of a process and its descendants until we have seen them.

This needs no privilege. It is not a sandbox: it only has to hear programs that mean no harm.
"""

from __future__ import annotations

import ctypes
import errno
import fcntl
import os
import select
import struct
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import NamedTuple

# By machine: the audit architecture, and the number of the `seccomp` call.
MACHINES = {"x86_64": (0xC000003E, 317), "aarch64": (0xC00000B7, 277)}
_LOAD, _IF_EQUAL, _IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x45, 0x06
_ALLOW, _NOTIFY = 0x7FFF0000, 0x7FC00000
_NO_NEW_PRIVILEGES, _SET_FILTER = 38, 1
_KEEP_SPECULATION, _NEW_LISTENER, _NO_INTERRUPTS = 4, 8, 32
_RECEIVE, _SEND, _SET_FLAGS, _CONTINUE, _SAME_CORE = 0xC0502100, 0xC0182101, 0x40082104, 1, 1
_CALL, _ANSWER = struct.Struct("QIIiIQ6q"), struct.Struct("QqiI")


class Call(NamedTuple):
    """A system call that waits for its answer."""

    id: int
    thread: int
    number: int
    arguments: tuple[int, ...]


def install(calls: Mapping[int, tuple[int, int] | None]) -> int:
    """Returns the listener. A call with (position, mask) is held only if its argument has a bit."""
    architecture, seccomp = MACHINES[os.uname().machine]
    allow, notify = (_RETURN, 0, 0, _ALLOW), (_RETURN, 0, 0, _NOTIFY)
    program = [(_LOAD, 0, 0, 4), (_IF_EQUAL, 1, 0, architecture), allow, (_LOAD, 0, 0, 0)]
    for number, test in calls.items():
        body = [notify]
        if test is not None:
            body = [(_LOAD, 0, 0, 16 + 8 * test[0]), (_IF_ANY_BIT, 0, 1, test[1]), notify, allow]
        program += [(_IF_EQUAL, 0, len(body), number), *body]
    program.append(allow)
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *line) for line in program))
    header = struct.pack("HP", len(program), ctypes.addressof(code))
    libc, word = ctypes.CDLL(None, use_errno=True), ctypes.c_ulong
    flags = _KEEP_SPECULATION | _NEW_LISTENER | _NO_INTERRUPTS
    for _ in range(3):
        if (listener := libc.syscall(word(seccomp), word(_SET_FILTER), word(flags), header)) >= 0:
            return int(listener)
        if ctypes.get_errno() == errno.EACCES:  # only root can do without this
            libc.prctl(_NO_NEW_PRIVILEGES, *map(word, (1, 0, 0, 0)))
        else:
            flags &= ~_NO_INTERRUPTS  # it came with Linux 5.19
    raise OSError(ctypes.get_errno(), "seccomp is not available")


def calls_of(listener: int, until: int | None = None) -> Iterator[Call]:
    """Ends when the last filtered process has gone, or when `until` can be read."""
    with suppress(OSError):  # from Linux 6.6 on, this halves the wait
        fcntl.ioctl(listener, _SET_FLAGS, _SAME_CORE)
    poll = select.poll()
    for descriptor in (listener, until):
        if descriptor is not None:
            poll.register(descriptor, select.POLLIN)
    while poll.poll() == [(listener, select.POLLIN)]:
        received = bytearray(_CALL.size)
        try:
            fcntl.ioctl(listener, _RECEIVE, received)
        except OSError:  # a signal has ended the call
            continue
        id, thread, _, number, _, _, *arguments = _CALL.unpack(received)
        yield Call(id, thread, number, tuple(arguments))


def answer(listener: int, call: Call, error: int = 0) -> bool:
    """Let the call go on, or fail with `error`. Returns whether it was still waiting."""
    with suppress(OSError):
        reply = _ANSWER.pack(call.id, 0, -error, 0 if error else _CONTINUE)
        fcntl.ioctl(listener, _SEND, bytearray(reply))
        return True
    return False
