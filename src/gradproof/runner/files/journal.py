"""Tells the other checks in a folder which paths this one has changed.

Without it, a check would take another's ten-step checkpoint for the user's, and put that back.
The ranks of a job that has one command for each are such checks too.
"""

from __future__ import annotations

import json
import os
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from gradproof.runner.exchange import VARIABLE
from gradproof.runner.files.states import Original, State
from gradproof.runner.files.store import Store

_NAME = "journal"
_ALIVE = 60.0  # seconds since a running check last touched its journal


class Journal:
    """A later line about a path replaces an earlier one."""

    def __init__(self, store: Store) -> None:
        self._store, self._file = store, store.home / _NAME
        self._others: dict[Path, tuple[int, dict[str, Original]]] = {}  # with the bytes read

    @contextmanager
    def locked(self, path: str = "") -> Iterator[None]:
        """One check at a time looks at a file and acts on it; `path` is one that will be noted.

        Otherwise one would copy the original while another's script overwrites it.
        """
        with ExitStack() as stack:
            # Inside another check, our own file calls would wait for the lock that we hold.
            if sys.platform != "win32" and VARIABLE not in os.environ:
                import fcntl

                with suppress(OSError):  # there is no store yet, or its disk has no locks
                    if os.path.lexists(path) or Path(path).is_relative_to(self._store.root):
                        self._store.make(self._store.home)
                    folder = os.open(self._store.home.parent, os.O_RDONLY)
                    stack.callback(os.close, folder)
                    fcntl.flock(folder, fcntl.LOCK_EX)
                    stack.callback(fcntl.flock, folder, fcntl.LOCK_UN)  # a fork may share it
            yield

    def note(self, original: Original) -> None:
        if not original.is_new or Path(original.path).is_relative_to(self._store.root):
            with suppress(OSError):  # the working directory may be read-only
                self._store.make(self._store.home)
                with self._file.open("a") as file:
                    print(json.dumps(vars(original)), file=file)

    def claim_on(self, path: str, now: State) -> Original | None:
        """What was at `path` before another running check made it what it is `now`."""
        for file in self._store.home.parent.glob(f"*/{_NAME}"):
            with suppress(OSError, ValueError, TypeError):  # ended, or of another release
                if file != self._file and time.time() - file.stat().st_mtime < _ALIVE:
                    claim = self._read(file).get(path)
                    if claim is not None and claim.left in (None, now):
                        return claim
        return None

    def _read(self, file: Path) -> dict[str, Original]:
        offset, claims = self._others.get(file, (0, {}))
        with file.open("rb") as stream:
            stream.seek(offset)
            lines = stream.read().split(b"\n")[:-1]
        for fields in map(json.loads, lines):
            states = {name: fields[name] and State(*fields[name]) for name in ("was", "left")}
            claims[fields["path"]] = Original(**fields | states)
        self._others[file] = offset + sum(len(line) + 1 for line in lines), claims
        return claims

    def keep_alive(self) -> None:
        with suppress(OSError):
            os.utime(self._file)

    def close(self) -> None:
        with suppress(OSError):
            self._file.unlink()
