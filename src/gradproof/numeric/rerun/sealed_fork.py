"""Running code in a forked process from which none of its effects can reach the program.

A fork keeps changes to memory to itself. The child also gives up the other ways out: open files
and sockets, new ones, shared memory, and Python's calls that change files or signal processes.
That guards against what ordinary code does, and is no defence against code that means harm.
"""

from __future__ import annotations

import builtins
import contextlib
import ctypes
import gc
import mmap
import os
import pickle
import select
import signal
import sys
import time
import traceback
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import torch

from gradproof._torch import forked_engine
from gradproof.numeric.errors import Inconclusive

Result = TypeVar("Result")

# Only Linux lists a process's shared memory, and there a fork is safe for the system's libraries.
IS_POSSIBLE = sys.platform == "linux" and os.path.exists("/proc/self/maps")

_PATIENCE = 0.25  # seconds between polls of the child
_MOST_IDLE_POLLS = 4
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_REFUSED = {  # Python's audit events
    **dict.fromkeys(
        "os.remove os.rename os.rmdir os.link os.symlink os.truncate os.chmod os.chown os.utime "
        "os.setxattr os.removexattr sqlite3.connect".split(),
        "it changes files",
    ),
    **dict.fromkeys(
        "subprocess.Popen os.system os.exec os.fork os.forkpty os.posix_spawn os.kill os.killpg "
        "socket.__new__".split(),
        "it talks to other processes",
    ),
}


def call(work: Callable[[], Result], seconds: float) -> Result:
    """The result of `work()`, which must pickle. Raises `Inconclusive` if there is none in time."""
    reader, writer = os.pipe()
    try:
        with _no_warning_about_threads():
            child = os.fork()
    except OSError as error:
        os.close(reader)
        os.close(writer)
        raise Inconclusive(f"no process could be forked ({error.strerror})") from error
    if not child:
        _be_the_child(work, writer, seconds)
    os.close(writer)
    try:
        is_done, answer = _receive(reader, child, seconds)
    finally:
        os.close(reader)
        with contextlib.suppress(ProcessLookupError, ChildProcessError):  # The program reaped it.
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, 0)
    if not is_done:
        raise answer
    return answer  # type: ignore[no-any-return]


def _no_warning_about_threads() -> contextlib.AbstractContextManager[object]:
    """Python warns that the child may hang, and `_receive` deals with that."""
    if sys.version_info < (3, 12):
        return contextlib.nullcontext()
    return warnings.catch_warnings(action="ignore", category=DeprecationWarning)


def _receive(reader: int, child: int, seconds: float) -> tuple[bool, Any]:
    deadline, idle_polls = time.monotonic() + seconds, 0
    pipe = select.poll()
    pipe.register(reader)
    while not pipe.poll(1000 * _PATIENCE):
        idle_polls = idle_polls + 1 if _is_asleep(child) else 0
        if idle_polls == _MOST_IDLE_POLLS:
            raise Inconclusive("it waits for another thread or process")
        if time.monotonic() > deadline:
            raise Inconclusive(f"checking it takes more than {seconds:.0f} seconds")
    with open(reader, "rb", closefd=False) as stream:
        try:
            return pickle.load(stream)  # type: ignore[no-any-return]
        except EOFError:
            raise Inconclusive("it writes to shared memory, or crashes when called again") from None


def _is_asleep(process: int) -> bool:
    try:
        return Path(f"/proc/{process}/stat").read_text().rpartition(") ")[2].startswith("S")
    except OSError:  # It has just ended.
        return False


def _be_the_child(work: Callable[[], object], writer: int, seconds: float) -> NoReturn:
    def answer(is_done: bool, value: object) -> NoReturn:
        with open(writer, "wb") as stream:
            pickle.dump((is_done, value), stream)
        os._exit(0)

    try:
        _seal(writer, seconds, lambda reason: answer(False, Inconclusive(reason)))
        forked_engine.stand_in_if_refused()
        answer(True, work())
    except Inconclusive as reason:
        answer(False, reason)
    except Exception:  # A bug of ours, which the parent reports as such.
        answer(False, RuntimeError(f"in a forked process:\n{traceback.format_exc()}"))
    finally:
        os._exit(1)  # The program's `finally` blocks and exit handlers belong to the parent.


def _seal(keep: int, seconds: float, refuse: Callable[[str], None]) -> None:
    gc.freeze()  # The parent's garbage may have finalizers.
    sys.settrace(None)
    sys.setprofile(None)
    sys.dont_write_bytecode = True
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)  # OpenMP would wait for threads that a fork doesn't have.
    libc = ctypes.CDLL(None)
    signal.pthread_sigmask(signal.SIG_SETMASK, signal.valid_signals() - _FATAL)
    for number in _FATAL:  # Leave at once, with no core dump and none of the program's handlers.
        libc.signal(number, libc._exit)
    signal.alarm(int(seconds) + 2)  # in case the parent is killed
    with contextlib.suppress(OSError):  # If memory runs out, this is the process to end.
        Path("/proc/self/oom_score_adj").write_text("1000")
    _protect_shared_memory(libc)
    _give_up_descriptors(keep)

    def audit(event: str, args: tuple[Any, ...]) -> None:
        if event == "open" and args[0] != keep and args[2] & _WRITING:
            refuse("it changes files")
        if event == "os.mkdir" and not os.path.isdir(args[0]):
            refuse("it changes files")
        if event in _REFUSED:
            refuse(_REFUSED[event])

    sys.addaudithook(audit)


_FATAL = {getattr(signal, f"SIG{name}", 0) for name in ("ALRM", "SEGV", "BUS", "ABRT", "FPE")}


def _protect_shared_memory(libc: ctypes.CDLL) -> None:
    for line in Path("/proc/self/maps").read_bytes().splitlines():
        addresses, access = line.split()[:2]
        if access[1:2] == b"w" and access.endswith(b"s"):
            start, end = (int(address, 16) for address in addresses.split(b"-"))
            if libc.mprotect(ctypes.c_void_p(start), ctypes.c_size_t(end - start), mmap.PROT_READ):
                raise Inconclusive("the program's shared memory could not be protected")


def _give_up_descriptors(keep: int) -> None:
    """Point the open ones at the null device, and allow no new one, which also binds C code."""
    import resource  # Windows lacks it.

    null = os.open(os.devnull, os.O_RDWR)
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        if descriptor not in (keep, null):
            os.dup2(null, descriptor)
    files, plain_import = resource.RLIMIT_NOFILE, builtins.__import__
    usual = resource.getrlimit(files)

    def import_with_files(*args: Any, **kwargs: Any) -> Any:
        before = resource.getrlimit(files)
        resource.setrlimit(files, usual)
        try:
            return plain_import(*args, **kwargs)
        finally:
            resource.setrlimit(files, before)

    builtins.__import__ = import_with_files
    resource.setrlimit(files, (0, usual[1]))
