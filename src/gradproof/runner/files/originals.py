"""What each path was before the run first touched it.

States are recorded, not operations. So it doesn't matter whether the operation then fails, or in
which order several processes act: undoing a run is giving each path its recorded state again.
"""

from __future__ import annotations

import errno
import json
import os
import shutil
import stat
import sys
import time
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, replace
from enum import Enum, auto
from pathlib import Path
from typing import BinaryIO, Literal

from gradproof.runner.files.store import BEFORE, Store

LARGEST_COPY = 2**30  # bytes; data sets are often mapped "r+" only to be read
UNTOUCHED = 1_000_000_000  # the time, in ns, on an empty stand-in that nothing has opened yet


class Change(Enum):
    """What is about to happen to a path."""

    APPEND = auto()
    EDIT = auto()  # its bytes are changed where they are
    TRUNCATE = auto()
    RELINK = auto()  # the name is made, removed or given to another file; no bytes change


@dataclass(frozen=True)
class Original:
    """The state of one path. A `log` did not exist, and was opened for appending."""

    path: str
    kind: Literal["absent", "log", "file", "symlink", "folder"]
    touched: float  # when
    mode: int = 0
    inode: int = 0
    modified: int = 0
    kept: str | None = None  # where a file's bytes are, if they could be kept; a symlink's target
    is_copy: bool = False  # and not a second name of the file itself
    emptied: bool = False  # the script was given an empty stand-in to write to

    @property
    def is_new(self) -> bool:
        return self.kind in ("absent", "log")


def read(journal: Path) -> dict[str, Original]:
    """The run's originals by path. A later line about a path replaces an earlier one."""
    return {original.path: original for original in _parse(journal.read_bytes())}


def _parse(content: bytes) -> list[Original]:
    return [Original(**json.loads(line)) for line in content.split(b"\n")[:-1]]


class Originals:
    """Sets files aside before they change. The processes of a run share the `journal`."""

    def __init__(self, journal: Path, store: Store) -> None:
        self._journal, self._store = journal, store
        self._known: dict[str, Original] = {}
        self._by_inode: dict[int, set[str]] = defaultdict(set)
        self._read_to = 0

    def before(self, change: Change, path: str) -> None:
        """`path` is absolute, and only its last part may be a symbolic link."""
        if self._store.holds(path):
            raise PermissionError(errno.EACCES, "gradproof keeps your original files here", path)
        with suppress(FileNotFoundError), self._open() as journal:  # no journal: the run is over
            self._catch_up(journal)
            if path not in self._known and (original := self._first_touch(change, path)):
                self._note(journal, original)
            if change in (Change.EDIT, Change.TRUNCATE):
                self._part_from_kept(journal, change, path)

    def _open(self) -> BinaryIO:
        journal = open(self._journal, "r+b", buffering=0)  # noqa: SIM115 (the caller closes it)
        if sys.platform != "win32":
            import fcntl

            fcntl.lockf(journal, fcntl.LOCK_EX)  # unlike flock, a fork does not inherit it
        return journal

    def _catch_up(self, journal: BinaryIO) -> None:
        journal.seek(self._read_to)
        for original in _parse(journal.read()):
            self._known[original.path] = original
            self._by_inode[original.inode].add(original.path)
        self._read_to = journal.tell()

    def _note(self, journal: BinaryIO, original: Original) -> None:
        journal.write(json.dumps(vars(original)).encode() + b"\n")
        self._catch_up(journal)

    def _first_touch(self, change: Change, path: str) -> Original | None:
        status = status_of(path)
        if status is None or self._is_in_new_folder(path):
            return Original(path, "log" if change is Change.APPEND else "absent", time.time())
        if stat.S_ISLNK(status.st_mode):
            return Original(path, "symlink", time.time(), kept=os.readlink(path))
        if stat.S_ISDIR(status.st_mode):
            return Original(path, "folder", time.time(), status.st_mode)
        if change is Change.APPEND or not stat.S_ISREG(status.st_mode):
            return None
        kept, is_copy = self._keep(change, path)
        facts = (status.st_mode, status.st_ino, status.st_mtime_ns)
        return Original(path, "file", time.time(), *facts, kept, is_copy)

    def _is_in_new_folder(self, path: str) -> bool:
        parents = (self._known.get(str(parent)) for parent in Path(path).parents)
        return any(parent and parent.kind != "folder" for parent in parents)

    def _keep(self, change: Change, path: str) -> tuple[str | None, bool]:
        with suppress(OSError):
            return self._store.put(path, BEFORE, os.link), False
        with suppress(OSError):  # this file system has no hard links
            return self._store.put(path, BEFORE, lambda *ends: _copy(change, *ends)), True
        return None, True

    def _part_from_kept(self, journal: BinaryIO, change: Change, path: str) -> None:
        """A file that is kept by a link must not be written to, under any of its names."""
        status = status_of(path)
        if status is None or not os.access(path, os.W_OK):
            return
        for name in list(self._by_inode.get(status.st_ino, ())):
            original = self._known[name]
            if original.is_copy or not original.kept or not is_same(original.kept, path):
                continue
            # An empty file may be a lock, which works only while it stays the same file.
            if change is Change.TRUNCATE and status.st_size and _stand_in(original.kept, path):
                self._note(journal, replace(original, emptied=name == path))
                continue
            try:
                _copy(change, original.kept, original.kept)
            except OSError:
                os.unlink(original.kept)
                original = replace(original, kept=None)
            self._note(journal, replace(original, is_copy=True))


def status_of(path: str) -> os.stat_result | None:
    try:
        return os.lstat(path)
    except (OSError, ValueError):
        return None


def is_same(first: str, second: str) -> bool:
    """Are these two names of one file?"""
    one, other = status_of(first), status_of(second)
    return one is not None and other is not None and os.path.samestat(one, other)


def _copy(change: Change, source: str, target: str) -> None:
    if change is Change.EDIT and os.path.getsize(source) > LARGEST_COPY:
        raise OSError(errno.EFBIG, "too large to copy", source)
    draft = Path(f"{target}.{os.getpid()}.part")
    try:
        shutil.copy2(source, draft)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def _stand_in(kept: str, path: str) -> bool:
    """Put an empty file like the `kept` one at `path`, in one step. Did that work?"""
    draft = Path(f"{kept}.{os.getpid()}.part")
    try:
        draft.touch()
        status = os.stat(kept)
        if hasattr(os, "chown"):
            with suppress(PermissionError):
                os.chown(draft, status.st_uid, status.st_gid)
        shutil.copystat(kept, draft)
        os.utime(draft, ns=(UNTOUCHED, UNTOUCHED))
        draft.replace(path)
    except OSError:
        draft.unlink(missing_ok=True)
        return False
    return True
