"""A program as it was at a git revision. The checkout and its index are only read."""

from __future__ import annotations

import os
import subprocess
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from gradproof.comparing.programs import Program
from gradproof.runner.errors import UsageError
from gradproof.runner.files import store
from gradproof.source.location import Location


class Revision:
    """Its files are written into the empty folder `into`."""

    def __init__(self, name: str, into: str) -> None:
        self._name, self._index = name, os.path.join(into, "index")
        self._top = Path(os.fsdecode(_git("rev-parse", "--show-toplevel")).rstrip("\n"))
        self._tree = Path(into, self._top.name or "tree")
        self._tree.mkdir()
        try:
            found = _git("rev-parse", "--verify", "--end-of-options", f"{name}^{{tree}}")
        except UsageError:
            raise UsageError(f"--rev: git knows no revision {name}") from None
        self._write_files(found.decode().strip())
        self._link_untracked()

    def _write_files(self, tree: str) -> None:
        options = ["-C", str(self._top), "-c", "core.splitIndex=false"]
        _git(*options, "read-tree", "--no-sparse-checkout", tree, index=self._index)
        _git(*options, "checkout-index", "--all", f"--prefix={self._tree}/", index=self._index)

    def _link_untracked(self) -> None:
        """Data, environments and submodules are not in the revision, and the program needs them."""
        untracked = _git("-C", str(self._top), "ls-files", "-z", "--others", "--directory")
        empty = [path for path in self._tree.rglob("*") if path.is_dir() and not os.listdir(path)]
        for path in empty:
            path.rmdir()
        names = [os.fsdecode(name) for name in untracked.split(b"\0") if name]
        for name in [".git", *names, *(str(path.relative_to(self._tree)) for path in empty)]:
            if not {"__pycache__", store.FOLDER} & set(Path(name).parts):
                with suppress(FileExistsError, NotADirectoryError):
                    (self._tree / name).parent.mkdir(parents=True, exist_ok=True)
                    (self._tree / name).symlink_to(self._top / name)

    def of(self, program: Program) -> Program:
        """An editable install still imports from the checkout, so it is given the old text too."""
        sources = {}
        for old in self._tree.rglob("*.py"):
            new = self._top / old.relative_to(self._tree)
            if new.is_file() and old.is_file() and (text := old.read_bytes()) != new.read_bytes():
                sources[str(new)] = text
        folder = self._tree / Path.cwd().resolve().relative_to(self._top.resolve())
        folder.mkdir(parents=True, exist_ok=True)
        name = f"{program.name} at {self._name}"
        return replace(program, name=name, folder=str(folder), sources=sources)

    def in_checkout(self, location: Location) -> Location:
        if not Path(location.file).is_relative_to(self._tree):
            return location
        return replace(location, file=str(self._top / Path(location.file).relative_to(self._tree)))


def _git(*words: str, index: str | None = None) -> bytes:
    variables = os.environ | ({"GIT_INDEX_FILE": index} if index else {})
    try:
        done = subprocess.run(["git", *words], env=variables, capture_output=True)
    except OSError as error:
        raise UsageError(f"--rev: git can't be started: {error.strerror}") from None
    if done.returncode:
        raise UsageError(f"--rev: {os.fsdecode(done.stderr).strip().removeprefix('fatal: ')}")
    return done.stdout
