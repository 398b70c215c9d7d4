"""Sets files aside just before the run changes them."""

from __future__ import annotations

import os
import shutil
import stat
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from enum import Enum, auto

from gradproof.runner.files import contents
from gradproof.runner.files.journal import Journal
from gradproof.runner.files.logs import Log
from gradproof.runner.files.states import Inode, Original, State, bytes_before
from gradproof.runner.files.store import BEFORE, LINKS, Store

UNTOUCHED = 1_000_000_000  # the time, in ns, on an empty stand-in that nothing has opened yet
_SLOW_TO_COPY = 2**30  # bytes


class Change(Enum):
    """What is about to happen to a path."""

    APPEND = auto()
    EDIT = auto()  # its bytes are changed where they are
    TRUNCATE = auto()
    RELINK = auto()  # the name is made, removed or given to another file; no bytes change
    METADATA = auto()  # its mode or its times


class Originals:
    """What each path was before the run changed it."""

    def __init__(self, store: Store, say: Callable[[str], None]) -> None:
        self.store, self.journal, self._say = store, Journal(store), say
        self.by_path: dict[str, Original] = {}
        self.superseded: list[Original] = []  # by another program's version, which took their place
        self.logs: dict[str, Log] = {}
        self.is_crowded = False  # they take up room that the script may need
        self._by_inode: dict[Inode, Original] = {}  # of the user's files
        self._left_as: dict[Inode, set[str]] = defaultdict(set)
        self._open_logs: dict[Inode, Log] = {}
        self._held: Counter[int] = Counter()  # bytes, by device

    def before(self, change: Change, path: str, program: str) -> list[str]:
        """Returns the paths whose state may now change. Only the last part may be a symlink."""
        now = State.of(path)
        if change is Change.APPEND and path not in self.by_path and now.inode not in self._by_inode:
            if path not in self.logs:
                self._open_log(path, now, program)
            return []
        known = self.by_path.get(path)
        if known is None or known.left not in (None, now):
            self._first_touch(change, path, now, program)
        if change not in (Change.RELINK, Change.METADATA) and now.kind == "file":
            self._before_write(change, path, now)
        return self.reopen(now.inode, path)

    def reopen(self, inode: Inode, *paths: str) -> list[str]:
        """The run is at work on this file again, whatever its names."""
        names = {name for name in self._left_as.pop(inode, ()) if self._is_left_as(name, inode)}
        for name in names.union(paths):
            self.by_path[name].left = None
            self.journal.note(self.by_path[name])
        return list(names.union(paths))

    def _is_left_as(self, path: str, inode: Inode) -> bool:
        left = self.by_path[path].left
        return left is not None and left.inode == inode

    def closed(self, path: str, now: State) -> None:
        """The run has finished with this path. A later change is another program's."""
        original = self.by_path[path]
        original.left = now
        if now.number:
            self._left_as[now.inode].add(path)
        if now.kind == "file" and now.size:
            original.size, original.last_bytes = now.size, bytes_before(path, now.size)
        self.journal.note(original)

    def log_of(self, inode: Inode) -> Log | None:
        for log in self.logs.values() if inode not in self._open_logs else ():
            if log.inode is None and (now := State.of(log.original.path)).kind == "file":
                log.inode, self._open_logs[now.inode] = now.inode, log
        return self._open_logs.get(inode)

    def _open_log(self, path: str, now: State, program: str) -> None:
        original = Original(path, now, time.time(), program=program)
        if claim := self.journal.claim_on(f"{path}\0log", now):
            original.was = claim.was
        self.journal.note(replace(original, path=f"{path}\0log"))
        self.logs[path] = Log(original, None)

    def _first_touch(self, change: Change, path: str, now: State, program: str) -> None:
        if older := self.by_path.get(path):
            self.superseded.append(older)
            self._by_inode.pop(older.was.inode, None)
        log = self.log_of(now.inode)
        if log is not None and log.original.path == path and log.is_all_ours(now):
            del self.logs[path], self._open_logs[now.inode]
            self.by_path[path] = log.original
            return
        original = Original(path, now, time.time(), program=program)
        with suppress(OSError):  # it has just gone, or can't be kept: the undo will name it
            if now.kind != "absent":
                original.mode = os.lstat(path).st_mode
            if now.kind == "symlink":
                original.kept = os.readlink(path)
            elif now.kind == "file":
                self._keep(original, frees_room=change in (Change.RELINK, Change.TRUNCATE))
        # Only now: a check notes its claim before its script changes anything.
        if claim := self.journal.claim_on(path, now):
            original = self._adopt(claim, original)
        self.by_path[path] = original
        if original.was.kind == "file" and (original.link or not original.is_copy):
            self._by_inode.setdefault(original.was.inode, original)
        self.journal.note(original)

    def _keep(self, original: Original, frees_room: bool) -> None:
        path, device = original.path, original.was.device
        size = contents.size_on_disk(os.stat(path)) if frees_room else 0
        original.is_copy = True
        if size and shutil.disk_usage(path).free < 2 * (self._held[device] + size):
            with suppress(OSError):
                original.kept = self.store.copy(path, BEFORE, elsewhere=True)
                return
            self.is_crowded = True
        self._held[device] += size
        try:
            original.kept, original.is_copy = self.store.put(path, BEFORE, os.link), False
        except OSError:  # this file system has no hard links
            original.kept = self.store.copy(path, BEFORE)

    def _adopt(self, claim: Original, own: Original) -> Original:
        """Share the other check's original, so that whichever ends last can put it back."""

        def linked(source: str | None, side: str) -> str | None:
            return source and self.store.put(own.path, side, lambda _, to: os.link(source, to))

        adopted = replace(claim, left=None, is_emptied=False, program=own.program)
        try:
            if claim.was.kind == "file":
                adopted.kept, adopted.link = linked(claim.kept, BEFORE), linked(claim.link, LINKS)
        except OSError:  # it has just ended
            return own
        if own.was.kind == "file" and own.kept:
            os.unlink(own.kept)
        return adopted

    def _before_write(self, change: Change, path: str, now: State) -> None:
        """A file that is kept by a link must not be written to, under any of its names."""
        named = self.by_path[path]
        named.is_edited |= named.is_copy and named.was.inode == now.inode
        original, is_log = self._by_inode.get(now.inode), self.log_of(now.inode) is not None
        if original is None or original.is_copy or not original.kept:
            self._open_logs.pop(now.inode, None)
            return
        if not os.access(path, os.W_OK):
            return
        self._open_logs.pop(now.inode, None)
        # An empty file may be a lock, which works only while it stays the same file.
        is_alone = now.size and os.stat(path).st_nlink == 2 and not is_log
        if change is Change.TRUNCATE and is_alone and _stand_in(original.kept, path):
            original.is_emptied = original.path == path
            return
        if now.size > _SLOW_TO_COPY:
            self._say(f"copying {path}, which the script opens for writing")
        link, original.kept = original.kept, None
        original.is_copy = original.is_edited = True
        original.link = self.store.put(original.path, LINKS, lambda _, to: os.rename(link, to))
        with suppress(OSError):
            original.kept = self.store.copy(original.path, BEFORE, source=original.link)
        self.journal.note(original)


def _stand_in(kept: str, path: str) -> bool:
    """Put an empty file like the `kept` one at `path`, in one step. Did that work?"""
    draft = f"{kept}.{os.getpid()}.part"
    try:
        os.close(os.open(draft, os.O_CREAT | os.O_WRONLY, stat.S_IRUSR | stat.S_IWUSR))
        contents.copy_metadata(kept, draft)
        os.utime(draft, ns=(UNTOUCHED, UNTOUCHED))
        os.replace(draft, path)
    except OSError:
        with suppress(OSError):
            os.unlink(draft)
        return False
    return True
