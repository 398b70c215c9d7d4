"""The folders that hold files which were set aside. A link or a rename needs one on each disk."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

FOLDER = ".gradproof"
BEFORE, AFTER = "before", "after"  # the user's versions, and the short run's


@dataclass(frozen=True)
class Store:
    """One run's folders. In each, a file keeps its path, so a person can move it back."""

    root: str  # the run's working directory
    name: str

    @property
    def home(self) -> Path:
        return Path(self.root, FOLDER, self.name)

    def holds(self, path: str) -> bool:
        return any(f"{FOLDER}{joint}{self.name}" in path for joint in (os.sep, "-"))

    def put(self, path: str, side: str, transfer: Callable[[str, str], object]) -> str:
        """Call `transfer(path, place)` with each possible place until it works, and return that."""
        failure = OSError(f"no folder can be made for {path}")
        for folder, base in self._folders(Path(path)):
            place = folder / side / Path(path).relative_to(base)
            try:
                self._make(folder)
                place.parent.mkdir(parents=True, exist_ok=True)
                transfer(path, str(place))
            except OSError as error:
                failure = error
                self._drop_if_empty(place.parent, folder)
            else:
                return str(place)
        raise failure

    def _folders(self, path: Path) -> Iterator[tuple[Path, Path]]:
        """Each folder, with the base of its paths. The script is least likely to list the top."""
        if path.is_relative_to(self.root):
            yield self.home, Path(self.root)
        else:
            yield self.home, Path(path.anchor)
        disk = path.parent.stat().st_dev
        for parent in reversed(path.parents):
            if parent.stat().st_dev == disk:
                yield parent / f"{FOLDER}-{self.name}", parent

    def _make(self, folder: Path) -> None:
        if folder.is_dir():
            return
        if folder != self.home:
            folder.mkdir(mode=0o700, exist_ok=True)
        with suppress(OSError):  # the working directory may be read-only
            self.home.mkdir(parents=True, exist_ok=True)
            (self.home / ".gitignore").write_text("*\n")
            if folder != self.home:  # so that everything can be found from one place
                (self.home / f"disk-{folder.stat().st_dev}").symlink_to(folder)

    def _drop_if_empty(self, inner: Path, folder: Path) -> None:
        with suppress(OSError):
            while inner.is_relative_to(folder):
                inner.rmdir()
                inner = inner.parent

    def tidy(self, places: list[str]) -> None:
        """Remove the folders that no longer hold a file. `places` are what `put` returned."""
        away = f"{FOLDER}-{self.name}"
        folders = {folder for at in places for folder in Path(at).parents if folder.name == away}
        for folder in (*folders, self.home):
            for inner, _, _ in os.walk(folder, topdown=False):
                with suppress(OSError):
                    os.rmdir(inner)
        with suppress(OSError):
            for link in self.home.glob("disk-*"):
                if not link.exists():
                    link.unlink()
            if os.listdir(self.home) == [".gitignore"]:
                (self.home / ".gitignore").unlink()
                self.home.rmdir()
        with suppress(OSError):
            self.home.parent.rmdir()


def left_behind(root: str) -> list[Path]:
    """Folders with originals that an earlier run has not put back: it was killed, or still runs."""
    runs = Path(root, FOLDER)
    return sorted([*runs.glob(f"*/{BEFORE}"), *runs.glob(f"*/disk-*/{BEFORE}")])
