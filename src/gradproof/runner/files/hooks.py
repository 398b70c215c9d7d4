"""Where the system can't report file calls: receives those of `writers`, and compares listings."""

from __future__ import annotations

import itertools
import json
import os
import shutil
import sys
import tempfile
import threading
from collections.abc import Container, Iterator
from contextlib import suppress
from multiprocessing.connection import Client, Listener

from gradproof.runner.files.keeper import Keeper

_MOST_LISTED = 100_000


class Hooks:
    """Serves the run's Python processes, and notices afterwards what they did not announce."""

    def __init__(self, keeper: Keeper, root: str) -> None:
        self._keeper, self._root = keeper, root
        self._before = dict(itertools.islice(_listing(root), _MOST_LISTED))
        is_windows = sys.platform == "win32"
        # A socket's path has to be short, which one in TMPDIR may not be.
        self._folder = tempfile.mkdtemp(prefix="gradproof-", dir=None if is_windows else "/tmp")
        pipe = rf"\\.\pipe\{os.path.basename(self._folder)}"
        self.address = pipe if is_windows else os.path.join(self._folder, "keeper")
        self._listener = Listener(self.address, backlog=128)
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._thread.start()

    def _serve(self) -> None:
        while True:
            with suppress(OSError, EOFError), self._listener.accept() as caller:
                if (message := json.loads(caller.recv_bytes())) is None:
                    return
                caller.send_bytes(b"%d" % self._keeper.hear(*message))

    def close(self) -> None:
        with Client(self.address) as server:
            server.send_bytes(b"null")
        self._thread.join()
        self._listener.close()
        shutil.rmtree(self._folder)

    def unannounced(self, announced: Container[str]) -> tuple[list[str], list[str]]:
        """The files that were changed or removed, and the new ones."""
        changed = [path for path, was in self._before.items() if _version(path) != was]
        now = _listing(self._root) if len(self._before) < _MOST_LISTED else ()
        new = [path for path, _ in now if path not in self._before]
        return [p for p in changed if p not in announced], [p for p in new if p not in announced]


def _listing(root: str) -> Iterator[tuple[str, tuple[int, int] | None]]:
    """Editors and version control write to hidden files all the time."""
    output = [os.fstat(stream).st_ino for stream in (1, 2)]
    for parent, folders, files in os.walk(root):
        folders[:] = [name for name in folders if not name.startswith((".", "__pycache__"))]
        for path in (os.path.join(parent, name) for name in files if not name.startswith(".")):
            with suppress(OSError):
                if os.lstat(path).st_ino not in output:
                    yield path, _version(path)


def _version(path: str) -> tuple[int, int] | None:
    with suppress(OSError):
        status = os.lstat(path)
        return status.st_size, status.st_mtime_ns
    return None
