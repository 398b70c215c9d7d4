"""The folders that hold files which were set aside. A link or a rename needs one on each disk."""

from __future__ import annotations

import errno
import itertools
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from gradproof.runner.files import contents

FOLDER = ".gradproof"
# The user's versions, the short run's, and second names of files that are edited in place.
BEFORE, AFTER, LINKS = "before", "after", "links"
_OLDER_CHECKS = 2  # whose versions outlive the start of another
_PLENTY = 10 * 2**30  # bytes


class Store:
    """One run's folders. In each, a file keeps its path, so a person can move it back."""

    def __init__(self, root: str) -> None:
        self.root = root  # the run's working directory
        self._name = f"{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}-{os.urandom(3).hex()}"
        self.home = Path(root, FOLDER, self._name)
        self._away = f"{FOLDER}-{self._name}"  # the name of its folders on other disks
        self._used: set[Path] = set()

    def holds(self, path: str) -> bool:
        return self._name in path

    def put(self, path: str, side: str, transfer: Callable[[str, str], object]) -> str:
        """Call `transfer(path, place)` with each place on its disk until it works; return that."""
        return self._try(self._near(Path(path)), path, side, transfer)

    def copy(self, path: str, side: str, *, source: str = "", elsewhere: bool = False) -> str:
        """Copy the file to a disk that has room; with `elsewhere`, not to its own."""
        status = os.stat(source or path)
        size = contents.size_on_disk(status)

        def transfer(_: str, place: str) -> None:
            parent = os.path.dirname(place)
            is_barred = elsewhere and os.stat(parent).st_dev == status.st_dev
            if is_barred or shutil.disk_usage(parent).free < size + min(size, _PLENTY):
                raise OSError(errno.ENOSPC, "there is no room for a copy")
            contents.copy(source or path, place)

        far = (Path(at, self._away) for at in (os.path.expanduser("~"), tempfile.gettempdir()))
        return self._try(itertools.chain(self._near(Path(path)), far), path, side, transfer)

    def _near(self, path: Path) -> Iterator[Path]:
        """The script is least likely to list the top of a disk."""
        yield self.home
        parents = [parent for parent in path.parents if parent.is_dir()]
        disk = parents[0].stat().st_dev
        yield from (at / self._away for at in reversed(parents) if at.stat().st_dev == disk)

    def _try(
        self, folders: Iterable[Path], path: str, side: str, transfer: Callable[[str, str], object]
    ) -> str:
        file, failure = Path(path), OSError(f"no folder can be made for {path}")
        for folder in folders:
            base = next(
                b for b in (folder.parent, self.root, file.anchor) if file.is_relative_to(b)
            )
            place = _unused(str(folder / side / file.relative_to(base)))
            try:
                self.make(folder)
                os.makedirs(os.path.dirname(place), exist_ok=True)
                transfer(path, place)
            except OSError as error:
                failure = error
            else:
                return place
        raise failure

    def make(self, folder: Path) -> None:
        if folder in self._used:
            return
        if folder == self.home:
            folder.parent.mkdir(mode=0o700, exist_ok=True)
        folder.mkdir(mode=0o700, exist_ok=True)
        self._used.add(folder)
        (folder / ".gitignore").write_text("*\n")
        if folder != self.home:
            with suppress(OSError):  # the working directory may be read-only
                self.make(self.home)  # so that everything can be found from one place
                (self.home / f"disk-{len(self._used)}").symlink_to(folder)

    def tidy(self) -> None:
        _tidy(self.home, self._used - {self.home})
        self._used.clear()


def prune(root: str, say: Callable[[str], None]) -> None:
    """Delete what the scripts of older checks wrote. Originals are named, and never deleted."""
    checks: dict[str, list[Path]] = {}  # a check's re-runs share its process id
    for home in sorted(Path(root, FOLDER).glob("*-*-*"), key=_modified, reverse=True):
        if any(home.glob(AFTER)) or any(home.glob(f"disk-*/{AFTER}")):
            checks.setdefault(home.name.split("-")[2], []).append(home)
    for home in itertools.chain(*list(checks.values())[_OLDER_CHECKS:]):
        linked = (link.resolve() for link in home.glob("disk-*"))
        away = [folder for folder in linked if folder.name == f"{FOLDER}-{home.name}"]
        for folder in (*away, home):
            if not folder.is_symlink():
                shutil.rmtree(folder / AFTER, ignore_errors=True)
        _tidy(home, away)
    runs = Path(root, FOLDER)
    for folder in sorted([*runs.glob(f"*/{BEFORE}"), *runs.glob(f"*/disk-*/{BEFORE}")]):
        say(f"another run has set originals aside, and not put them back: {folder}")


def _modified(folder: Path) -> float:
    with suppress(OSError):  # another check has just removed it
        return folder.stat().st_mtime
    return 0


def _tidy(home: Path, away: Iterable[Path]) -> None:
    """Remove the folders that no longer hold a file."""
    for folder in (*away, home):
        for link in folder.glob("disk-*"):
            if not link.exists():
                link.unlink(missing_ok=True)
        for inner, _, _ in os.walk(folder, topdown=False):
            with suppress(OSError):
                if inner == str(folder) and os.listdir(inner) == [".gitignore"]:
                    (folder / ".gitignore").unlink()
                os.rmdir(inner)
    with suppress(OSError):
        home.parent.rmdir()


def _unused(place: str) -> str:
    names = (f"{place}.{number}" if number else place for number in itertools.count())
    return next(name for name in names if not os.path.lexists(name))
