"""The two ends of a run: its changes to files are kept, or they are undone."""

from __future__ import annotations

import filecmp
import os
import shutil
import stat
import tempfile
import time
from collections.abc import Callable, Container
from contextlib import suppress
from dataclasses import dataclass, field

from gradproof.report import Restored
from gradproof.runner.files import contents
from gradproof.runner.files.originals import UNTOUCHED, Originals
from gradproof.runner.files.states import Original, State, bytes_before
from gradproof.runner.files.store import AFTER

_SHARED_MEMORY = "/dev/shm"


@dataclass
class Settled:
    """What has become of a run's files."""

    restored: list[Restored] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)  # each names a file that is not as it was
    remarks: list[str] = field(default_factory=list)


def keep(originals: Originals) -> Settled:
    """Leave every file as it would be had the script run under plain Python."""
    if originals.is_crowded:  # the script may have failed to save for want of that room
        return Settled(
            remarks=[f"the disk is nearly full: older files are in {originals.store.home}"]
        )
    for original in (*originals.by_path.values(), *originals.superseded):
        now = State.of(original.path)
        with suppress(OSError):  # the original then stays in the store
            if original.is_emptied and original.kept and (now.size, now.modified) == (0, UNTOUCHED):
                os.replace(original.kept, original.path)  # the write never began
            _discard(original)
    return Settled()


def _discard(original: Original) -> None:
    for place in (original.kept, original.link) if original.was.kind == "file" else ():
        with suppress(FileNotFoundError):
            os.unlink(place or "")


class Undo:
    """Gives each path its original state. What the run wrote is moved aside, never deleted."""

    def __init__(self, originals: Originals, staying: Container[str]) -> None:
        self._originals, self._store, self._staying = originals, originals.store, staying
        self._moved: dict[str, str | None] = {}  # where the run's version of a path is now
        self._failed: dict[str, str] = {}
        self._remarks: list[str] = []
        kept = (o for o in originals.by_path.values() if o.was.kind == "file" and o.kept)
        self._needs_room = any(State.of(o.kept or "").device != o.was.device for o in kept)

    def run(self) -> Settled:
        ours = []
        for path, original in sorted(self._originals.by_path.items()):
            if original.is_superseded(State.of(path)):
                self._leave(original, is_latest=True)
            elif path not in self._staying:
                ours.append(original)
        for original in self._originals.superseded:
            self._leave(original, is_latest=False)
        for action, order in [
            (self._write_back, ours),
            (self._clear, ours),
            (self._remove_folder, ours[::-1]),
            (self._put_back, ours),
            (self._take_back, [log.original for log in self._originals.logs.values()]),
            (self._remove_folder, ours[::-1]),
        ]:
            for original in order:
                self._attempt(action, original)
        listed = [
            Restored(*move) for move in sorted(self._moved.items()) if self._is_listed(move[0])
        ]
        return Settled(listed, list(self._failed.values()), self._remarks)

    def _attempt(self, action: Callable[[Original], None], original: Original) -> None:
        try:
            if original.path not in self._failed:
                action(original)
        except OSError as error:
            self._fail(original, error.strerror or str(error))

    def _fail(self, original: Original, reason: str) -> None:
        self._failed[original.path] = f"{original.path} ({reason}){_where(original)}"

    def _leave(self, original: Original, is_latest: bool) -> None:
        """Another program's version stays. Does it still hold some of the run's bytes?"""
        path, left, now = original.path, original.left, State.of(original.path)
        if original.link:
            os.unlink(original.link)
        has_other_name = _where(original) and os.stat(original.kept or "").st_nlink > 1
        if has_other_name or self._originals.journal.claim_on(path, now):  # a second check has it
            return _discard(original)
        if is_latest and left and left.inode == now.inode and left.size:
            if original.is_edited or bytes_before(path, left.size) == original.last_bytes:
                return self._fail(
                    original, "another program has written to the short run's version"
                )
        if _where(original):
            self._remarks.append(f"{path} stays as another program has left it{_where(original)}")
        return None

    def _write_back(self, original: Original) -> None:
        is_in_place = State.of(original.path).inode == original.was.inode
        file = original.link or (original.path if is_in_place and original.is_copy else None)
        if file is None or original.was.kind != "file":
            return
        if original.kept is None:
            if State.of(file) != original.was:
                _discard(original)
                raise OSError("there was no room for a copy")
        elif not filecmp.cmp(original.kept, file, shallow=False):
            self._moved[original.path] = None
            with suppress(OSError):  # without room for both, the user's version comes first
                self._moved[original.path] = self._store.copy(original.path, AFTER, source=file)
            with suppress(PermissionError):
                os.chmod(file, original.mode | stat.S_IWUSR)
            contents.write_back(original.kept, file)

    def _is_original(self, original: Original, now: State) -> bool:
        if now.kind == original.was.kind == "symlink":
            return os.readlink(original.path) == original.kept
        return now.kind == original.was.kind and now.inode == original.was.inode

    def _clear(self, original: Original) -> None:
        path, now = original.path, State.of(original.path)
        if now.kind in ("absent", "folder") or self._is_original(original, now):
            return
        if original.was.kind == "file" and not (original.kept or original.link):
            raise OSError("it could not be set aside")
        with suppress(FileNotFoundError):  # another rank was quicker
            self._moved[path] = self._move_aside(path, now) or self._moved.get(path)

    def _move_aside(self, path: str, now: State) -> str | None:
        if not now.size or os.path.dirname(path) == _SHARED_MEMORY:
            os.unlink(path)
            return None
        if self._needs_room and now.kind == "file":
            with suppress(OSError):
                place = self._store.copy(path, AFTER, elsewhere=True)
                os.unlink(path)
                return place
        return self._store.put(path, AFTER, os.rename)

    def _remove_folder(self, original: Original) -> None:
        if original.was.kind != "folder" and State.of(original.path).kind == "folder":
            with suppress(OSError):  # it holds a download, or another program's file
                os.rmdir(original.path)

    def _put_back(self, original: Original) -> None:
        path, was = original.path, original.was
        if original.is_new:
            return
        if not self._is_original(original, now := State.of(path)):
            source = original.link or original.kept
            if now.kind != "absent":
                raise OSError("something else is in its place")
            os.makedirs(path if was.kind == "folder" else os.path.dirname(path), exist_ok=True)
            if was.kind != "folder":
                if source is None:
                    raise OSError("it could not be set aside")
                os.symlink(source, path) if was.kind == "symlink" else shutil.move(source, path)
                self._moved.setdefault(path, None)
        with suppress(PermissionError):
            if was.kind != "symlink" and os.stat(path).st_mode != original.mode:
                os.chmod(path, stat.S_IMODE(original.mode))
            now = State.of(path)
            if was.kind == "file" and now.size == was.size and now.modified != was.modified:
                os.utime(path, ns=(time.time_ns(), was.modified))
        _discard(original)

    def _take_back(self, original: Original) -> None:
        if original.path not in self._staying:
            if place := self._originals.logs[original.path].take_back(self._store):
                self._moved.setdefault(original.path, place)

    def _is_listed(self, path: str) -> bool:
        """Not the run's temporary files, which nobody would look for."""
        by_path = self._originals.by_path
        while (parent := os.path.dirname(path)) in by_path and by_path[parent].is_new:
            path = parent
        is_new = path not in by_path or by_path[path].is_new
        temporary = {os.path.realpath(tempfile.gettempdir()), _SHARED_MEMORY} - {self._store.root}
        return not (is_new and parent in temporary)


def _where(original: Original) -> str:
    is_kept = original.was.kind == "file" and os.path.exists(original.kept or "")
    return f"; the original is at {original.kept}" if is_kept else ""
