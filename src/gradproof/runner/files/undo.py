"""The two ends of a run: its changes to files are kept, or they are undone."""

from __future__ import annotations

import filecmp
import os
import shutil
import stat
import tempfile
from collections.abc import Callable, Container, Iterable
from contextlib import suppress
from pathlib import Path

from gradproof.report import Restored
from gradproof.runner.files.originals import UNTOUCHED, Original, is_same, status_of
from gradproof.runner.files.store import AFTER, Store

_WEIGHTS = tuple(".bin .ckpt .distcp .npy .npz .pickle .pkl .pt .pth .safetensors .tar".split())
_CACHES = (".cache", ".triton", "torchinductor")


def keep(originals: Iterable[Original], store: Store) -> None:
    """Leave every file as it would be had the script run under plain Python."""
    places = []
    for original in originals:
        if original.kind == "file" and original.kept:
            places.append(original.kept)
            with suppress(OSError):  # the original then stays in the store
                if original.emptied:
                    _finish_write(original.kept, original.path)
                Path(original.kept).unlink(missing_ok=True)
    store.tidy(places)


def _finish_write(kept: str, path: str) -> None:
    status = status_of(path)
    if status is None or not stat.S_ISREG(status.st_mode):
        return
    if status.st_mtime_ns == UNTOUCHED and not status.st_size:  # the write never began
        os.replace(kept, path)
    elif os.stat(kept).st_nlink > 1 and not is_same(kept, path):  # its other names see it too
        shutil.copyfile(path, kept)
        os.replace(kept, path)


class Undo:
    """Gives each path its original state. Nothing is deleted, unless the run was only a trial."""

    def __init__(self, originals: dict[str, Original], store: Store, *, is_trial: bool) -> None:
        self._originals, self._store, self._is_trial = originals, store, is_trial
        self._places = [o.kept for o in originals.values() if o.kind == "file" and o.kept]
        self.restored: list[Restored] = []
        self.failures: list[str] = []

    def run(self, training_began: float) -> None:
        """New files stay, apart from checkpoints that would pass for the latest of older ones."""
        for path in sorted(self._in_the_way()):
            self._attempt(self._take_away, self._originals[path])
        put_back = {"folder": self._folder, "symlink": self._symlink, "file": self._file}
        for _, original in sorted(self._originals.items()):
            if not original.is_new:
                self._attempt(put_back[original.kind], original)
        for path in sorted(self._rival_checkpoints(training_began)):
            self._attempt(self._take_away, self._originals[path])
        for path, original in sorted(self._originals.items(), reverse=True):
            if original.is_new and os.path.isdir(path):
                with suppress(OSError):  # a new folder that is empty
                    os.rmdir(path)
        self._store.tidy(self._places)

    def _attempt(self, action: Callable[[Original], None], original: Original) -> None:
        try:
            action(original)
        except OSError as error:
            safe = f"; the original is at {original.kept}" if original.kind == "file" else ""
            self.failures.append(f"{original.path} ({error.strerror or error}){safe}")

    def _new(self) -> dict[str, Original]:
        return {p: o for p, o in self._originals.items() if o.is_new and os.path.lexists(p)}

    def _in_the_way(self) -> set[str]:
        """The new names of files that were moved, and what is in a folder that was made again."""
        new = self._new()
        if self._is_trial:
            return set(new)
        inodes = {o.inode: o.kept for o in self._originals.values() if o.kind == "file" and o.kept}
        moved = {p for p in new if is_same(p, inodes.get(os.lstat(p).st_ino, ""))}
        remade = {path for path, original in self._originals.items() if original.kind == "folder"}
        return moved | {path for path in new if os.path.dirname(path) in remade}

    def _rival_checkpoints(self, training_began: float) -> set[str]:
        new = self._new()
        late = {p for p, o in new.items() if o.touched >= training_began and o.kind != "log"}
        weights = [p for p in late if p.endswith(_WEIGHTS) and not self._is_cached(p)]
        saves = {_outermost(path, late) for path in weights if _has_older_sibling(path, new)}
        # What is saved beside weights belongs to them: a configuration, a pointer to the latest.
        folders = set(map(os.path.dirname, saves))
        return {path for path in late if os.path.dirname(path) in folders}

    def _is_cached(self, path: str) -> bool:
        """A download, a compiled kernel or a scratch file, which no run resumes from."""
        own = Path(os.path.commonpath([path, self._store.root]))
        parts = Path(path).relative_to(own).parts
        scratch = Path(tempfile.gettempdir(), tempfile.gettempprefix())
        is_scratch = path.startswith(str(scratch)) and not str(own).startswith(str(scratch))
        return is_scratch or any(part.startswith(_CACHES) for part in parts)

    def _take_away(self, original: Original) -> None:
        if os.path.lexists(original.path):  # its folder may have gone before it
            self._list(original.path, self._move_aside(original.path))

    def _folder(self, original: Original) -> None:
        path = original.path
        if os.path.islink(path) or not os.path.isdir(path):
            self._move_aside(path)
            os.makedirs(path)
            os.chmod(path, stat.S_IMODE(original.mode))

    def _symlink(self, original: Original) -> None:
        path = original.path
        if original.kept and not (os.path.islink(path) and os.readlink(path) == original.kept):
            kept_at = self._move_aside(path)
            os.symlink(original.kept, path)
            self._list(path, kept_at)

    def _file(self, original: Original) -> None:
        path, kept, now = original.path, original.kept, status_of(original.path)
        is_in_place = now is not None and now.st_ino == original.inode and stat.S_ISREG(now.st_mode)
        if kept is None:
            if now is None or not is_in_place or now.st_mtime_ns != original.modified:
                self.failures.append(f"{path} (it was too large to copy, or there was no room)")
        elif is_same(kept, path):
            os.unlink(kept)
        elif is_in_place and original.is_copy:  # writing it back also mends its other names
            if not filecmp.cmp(kept, path, shallow=False):
                kept_at = None if self._is_trial else self._put(path, shutil.copy2)
                shutil.copyfile(kept, path)
                self._list(path, kept_at)
            with suppress(PermissionError):
                shutil.copystat(kept, path)
            os.unlink(kept)
        else:
            kept_at = self._move_aside(path)
            os.makedirs(os.path.dirname(path), exist_ok=True)
            shutil.move(kept, path)
            self._list(path, kept_at)

    def _move_aside(self, path: str) -> str | None:
        if not os.path.lexists(path):
            return None
        if not self._is_trial:
            return self._put(path, os.rename)
        if os.path.isdir(path) and not os.path.islink(path):
            shutil.rmtree(path)
        else:
            os.unlink(path)
        return None

    def _put(self, path: str, transfer: Callable[[str, str], object]) -> str:
        self._places.append(self._store.put(path, AFTER, transfer))
        return self._places[-1]

    def _list(self, path: str, kept_at: str | None) -> None:
        self.restored.append(Restored(path, kept_at))


def _has_older_sibling(path: str, new: Container[str]) -> bool:
    """As `runs/9/last.pt` has in `runs/8/best.pt`: of the same kind, and as deep."""
    folder = Path(_outermost(path, new)).parent
    depth = len(Path(path).relative_to(folder).parts)
    alike = folder.glob("*/" * (depth - 1) + f"*{Path(path).suffix}")
    return any(str(sibling) not in new for sibling in alike)


def _outermost(path: str, among: Container[str]) -> str:
    while os.path.dirname(path) in among:
        path = os.path.dirname(path)
    return path
