"""Hears of each file call of a run before it is made, and notices when the run has closed a file.

A file is the run's from the call that changes it until none of the run's processes has it open.
Its state is noted then, so a later change is known to be another program's.
"""

from __future__ import annotations

import errno
import os
import stat
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import psutil

from gradproof.runner.files.logs import Chunk
from gradproof.runner.files.originals import Change, Originals
from gradproof.runner.files.states import Inode, State

_NOT_THE_USERS = ("/proc/", "/sys/")
_BETWEEN_SCANS = 0.01  # seconds
_SCAN_ALLOWANCE, _SCAN_SHARE = 1.0, 0.05  # seconds, and then this share of the time


class _Pending(NamedTuple):
    caller: object  # None once its call is known to have returned
    state: State  # just before that call
    opens: bool


class Keeper:
    """The methods named after file calls take absolute paths, as the program spelt them."""

    def __init__(
        self,
        originals: Originals,
        own_folders: Iterable[str],
        processes: Callable[[], list[psutil.Process]],
    ) -> None:
        self._originals, self._processes = originals, processes
        self._ignored = (*_NOT_THE_USERS, *own_folders)
        self._pending: dict[str, _Pending] = {}
        self._in_flight: dict[object, list[str]] = {}
        self._caller: object = None
        self._program = ""
        self._lock, self._is_over = threading.Lock(), threading.Event()
        self._started, self._scanning = time.monotonic(), 0.0
        self._is_frozen = False
        self.failure: Exception | None = None

    def start(self) -> None:
        threading.Thread(target=self._follow, daemon=True).start()

    def close(self) -> None:
        with self._lock:
            self._is_over.set()

    def hear(self, caller: object, program: str, call: str, *arguments: Any) -> int:
        """`caller` is about to make a call. Returns the error number to refuse it with, or 0."""
        with self._lock:
            if self._is_over.is_set():
                return 0
            for path in self._in_flight.pop(caller, ()):
                if path in self._pending and self._pending[path].caller == caller:
                    self._pending[path] = self._pending[path]._replace(caller=None)
            self._caller, self._program = caller, program
            try:
                getattr(self, call)(*arguments)
            except _Refused:
                return errno.EACCES
            except Exception as error:  # the change could not be undone, so it is not made
                self.failure = self.failure or error
                return errno.EIO
            return 0

    def returned(self) -> None:
        """Says only that the caller's last call has returned."""

    def open(self, path: str, flags: int) -> None:
        if flags & os.O_CREAT and flags & os.O_EXCL:
            self.create(path, opens=True)
        elif os.path.isfile(target := os.path.realpath(path)) or not os.path.lexists(target):
            writes = flags & (os.O_WRONLY | os.O_RDWR | os.O_TRUNC)
            if writes if os.path.exists(target) else flags & os.O_CREAT:
                change = Change.APPEND if flags & os.O_APPEND else Change.EDIT
                self._before(Change.TRUNCATE if flags & os.O_TRUNC else change, target, opens=True)

    def save(self, path: str) -> None:
        """A compiled writer, which may follow a symbolic link or replace it."""
        self.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
        if os.path.islink(path):
            self.remove(path)

    def guess(self, path: str, edits: bool) -> None:
        """A child command names this path. It is the run's for as long as the run lasts."""
        self._caller = object()
        for each in _tree(_named(path)):
            is_edited = edits and os.path.isfile(each) and not os.path.islink(each)
            self._before(Change.EDIT if is_edited else Change.RELINK, each)
            self._pending.pop(each, None)

    def truncate(self, path: str) -> None:
        if os.path.isfile(path):
            self._before(Change.EDIT, os.path.realpath(path))

    def touch(self, path: str) -> None:
        if os.path.isfile(path) or os.path.isdir(path):
            self._before(Change.METADATA, os.path.realpath(path))
        if os.path.islink(path):
            self._before(Change.METADATA, _named(path))

    def create(self, path: str, opens: bool = False) -> None:
        if not os.path.lexists(name := _named(path)) and os.path.isdir(os.path.dirname(name)):
            self._before(Change.RELINK, name, opens)

    def remove(self, path: str) -> None:
        if os.path.lexists(name := _named(path)):
            self._before(Change.RELINK, name)

    def link(self, source: str, target: str) -> None:
        self.remove(source)  # a write to the new name would change the file under its old one
        self.create(target)

    def rename(self, source: str, target: str, swaps: bool = False) -> None:
        old, new = _named(source), _named(target)
        for here, there in [(old, new), (new, old)][: 1 + swaps]:
            for path in _tree(here) if os.path.lexists(here) else ():
                self._before(Change.RELINK, path)
                self._before(Change.RELINK, there + path.removeprefix(here))

    def write(self, path: str, chunk: Callable[[], Chunk] | list[Any]) -> None:
        """`chunk` gives the bytes, which are needed only for a log."""
        with suppress(OSError):  # the descriptor is not open
            status = os.stat(path)
            if stat.S_ISREG(status.st_mode):
                inode = status.st_dev, status.st_ino
                self._await(self._originals.reopen(inode), opens=True)
                if log := self._originals.log_of(inode):
                    written = chunk() if callable(chunk) else Chunk(*chunk)
                    log.chunks += [(status.st_size, written)] if written.length else []

    def _before(self, change: Change, path: str, opens: bool = False) -> None:
        if self._originals.store.holds(path):
            raise _Refused
        if not self._is_ignored(path):
            self._scan_if_cheap()
            with self._originals.journal.locked(path):
                self._await(self._originals.before(change, path, self._program), opens)

    def _await(self, paths: list[str], opens: bool) -> None:
        for path in paths:
            self._pending[path] = _Pending(self._caller, State.of(path), opens)
            self._in_flight.setdefault(self._caller, []).append(path)

    def _is_ignored(self, path: str) -> bool:
        package, is_bytecode, _ = path.partition(f"{os.sep}__pycache__")
        if is_bytecode:  # unless it would keep a new folder from going
            original = self._originals.by_path.get(package)
            return original is None or not original.is_new
        return path.startswith(self._ignored) or _is_our_output(path)

    def _follow(self) -> None:
        touched = 0.0
        while not self._is_over.wait(_BETWEEN_SCANS):
            with self._lock:
                if not self._is_over.is_set():
                    self._scan_if_cheap()
                    if time.monotonic() > touched + 1:
                        touched = time.monotonic()
                        self._originals.journal.keep_alive()

    def _scan_if_cheap(self) -> None:
        began = time.monotonic()
        if self._scanning < _SCAN_ALLOWANCE + _SCAN_SHARE * (began - self._started):
            self._scan()
            self._scanning += time.monotonic() - began

    def freeze(self) -> None:
        """From now on, no file counts as closed."""
        with self._lock:
            self._scan()
            self._is_frozen = True

    def _scan(self) -> None:
        pending = () if self._is_frozen else self._pending.items()
        made = [path for path, call in pending if _was_made(call, path)]
        files = any(State.of(path).kind == "file" for path in made)
        in_use = _open_inodes(self._processes) if files else set()
        for path in made:
            if (now := State.of(path)).inode not in in_use:
                del self._pending[path]
                with self._originals.journal.locked():
                    self._originals.closed(path, now)


class _Refused(Exception):
    """The script tries to change the store."""


def _was_made(call: _Pending, path: str) -> bool:
    """An `open` creates or empties its file before the process has a descriptor for it."""
    if call.caller is None:
        return True
    now = State.of(path)
    if now != call.state and (now.size or not call.opens):
        return True
    return isinstance(call.caller, int) and not os.path.exists(f"/proc/{call.caller}")


def _open_inodes(processes: Callable[[], list[psutil.Process]]) -> set[Inode]:
    """Until no new process appears, since a parent may hand a file to a child and close it."""
    found: set[Inode] = set()
    seen: set[psutil.Process] = set()
    while fresh := [process for process in processes() if process not in seen]:
        seen.update(fresh)
        for process in fresh:
            with suppress(OSError, psutil.Error):
                for path in _open_paths(process):
                    with suppress(OSError):
                        status = os.stat(path)
                        found.add((status.st_dev, status.st_ino))
    return found


def _open_paths(process: psutil.Process) -> Iterator[str | bytes]:
    if not os.path.isdir("/proc/self/fd"):
        yield from (file.path for file in process.open_files())
        return
    # A descriptor that is moved during the first listing, as for `> file`, is in the second.
    for _ in range(2):
        yield from (entry.path for entry in os.scandir(f"/proc/{process.pid}/fd"))
    with open(f"/proc/{process.pid}/maps", "rb") as maps:
        yield from (line.split(None, 5)[-1].rstrip(b"\n") for line in maps if b" rw-s " in line)


def _named(path: str) -> str:
    """The entry that `path` names in its folder, which may be a symbolic link."""
    parent, last = os.path.split(path.rstrip(os.sep))
    return os.path.normpath(os.path.join(os.path.realpath(parent), last))


def _tree(top: str) -> Iterator[str]:
    yield top
    for parent, folders, files in () if os.path.islink(top) else os.walk(top):
        yield from (os.path.join(parent, name) for name in (*folders, *files))


def _is_our_output(path: str) -> bool:
    """As with `> log.txt`: the report is about to be printed into this file."""
    with suppress(OSError):
        return any(os.path.samestat(os.stat(path), os.fstat(stream)) for stream in (1, 2))
    return False
