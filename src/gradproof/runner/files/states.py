"""What is at a path: now, and before the run first changed it."""

from __future__ import annotations

import os
import stat
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal, NamedTuple

Kind = Literal["absent", "file", "symlink", "folder"]
Inode = tuple[int, int]  # with its device


class State(NamedTuple):
    """Enough to tell one version of a file from another."""

    kind: Kind
    device: int = 0
    number: int = 0
    size: int = 0
    modified: int = 0

    @property
    def inode(self) -> Inode:
        return self.device, self.number

    @classmethod
    def of(cls, path: str) -> State:
        """Nothing is at a path that now leads through a symbolic link."""
        parent = os.path.dirname(path)
        with suppress(OSError, ValueError):
            status = os.lstat(path)
            if os.path.realpath(parent) == parent:
                if stat.S_ISDIR(status.st_mode):
                    return cls("folder")
                kind: Kind = "symlink" if stat.S_ISLNK(status.st_mode) else "file"
                return cls(kind, status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns)
        return cls("absent")


@dataclass
class Original:
    """One path that the run has changed. Undoing the run is giving it its old state again.

    States are recorded, not operations, so it doesn't matter whether an operation then fails.
    """

    path: str
    was: State
    touched: float  # when
    mode: int = 0
    kept: str | None = None  # a file with the old bytes, if one could be made; a symlink's target
    is_copy: bool = False  # `kept` is not a second name of the file itself
    link: str | None = None  # such a name, beside a copy
    is_edited: bool = False  # in place
    is_emptied: bool = False  # the script was given an empty stand-in to write to
    left: State | None = None  # as the run left it; None while the run may be writing to it
    size: int = 0  # of the latest file that the run left there
    last_bytes: str = ""  # of that file, in hexadecimal
    program: str = ""  # the one that first changed it

    @property
    def is_new(self) -> bool:
        return self.was.kind == "absent"

    def is_superseded(self, now: State) -> bool:
        """Has another program changed the path since the run did?"""
        is_as_it_was = now == self.was or (now.kind == "file" and now[3:] == self.was[3:])
        return self.left is not None and now != self.left and not is_as_it_was


def bytes_before(path: str, end: int) -> str:
    with suppress(OSError), open(path, "rb") as file:
        file.seek(max(end - 64, 0))
        return file.read(min(end, 64)).hex()
    return ""
