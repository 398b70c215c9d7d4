"""Tells `Originals` of each change to a file, just before it happens.

Python announces its own file calls as audit events, however they were imported, and NumPy and
pickle use those calls. Libraries that write from compiled code are wrapped one by one.
"""

from __future__ import annotations

import functools
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import ModuleType
from typing import Any

from gradproof._torch.patches import OnImport, Patch
from gradproof.runner.files.originals import Change, Originals

# By module: the function, and the position and name of its path argument.
_COMPILED_WRITERS = {
    "torch": [
        ("save", 1, "f"),
        ("serialization.save", 1, "f"),
        ("jit.save", 1, "f"),
        ("jit.RecursiveScriptModule.save", 1, "f"),
        ("export.save", 1, "f"),
    ],
    "safetensors": [("serialize_file", 1, "filename")],
    "safetensors.numpy": [("save_file", 1, "filename")],
    "safetensors.torch": [("save_file", 1, "filename")],
}
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_NOT_THE_USERS = ("/proc/", "/sys/")


class Writers:
    """The hooks of one process. Its forks inherit them."""

    def __init__(
        self, originals: Originals, own_folder: tuple[str, ...], *, undo_appends: bool
    ) -> None:
        self._originals, self._own_folder = originals, own_folder
        self._append = Change.EDIT if undo_appends else Change.APPEND
        self._thread = threading.local()
        self._reset()

    def _reset(self) -> None:
        self._lock = threading.Lock()
        self.saving: set[int] = set()  # the threads that are inside a compiled writer

    def install(self) -> None:
        handlers: dict[str, Callable[..., None]] = {
            "open": self._open,
            "os.truncate": lambda path, _: self._before(Change.EDIT, _followed(path)),
            "os.remove": self._relink,
            "os.rmdir": self._relink,
            "os.mkdir": lambda path, _, folder: self._create(path, folder),
            "os.symlink": lambda _, path, folder: self._create(path, folder),
            "os.link": self._link,
            "os.rename": self._rename,
        }

        def hook(event: str, arguments: tuple[Any, ...]) -> None:
            if event in handlers and not self._is_ours:
                handlers[event](*arguments)

        sys.addaudithook(hook)
        Patch(os, "open", self._open_in_folder).apply()
        for name in _COMPILED_WRITERS:
            OnImport(name, self._wrap_writers)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._reset)

    def stop_listening(self) -> None:
        self._thread.is_ours = True

    @contextmanager
    def _unheard(self) -> Iterator[None]:
        was_ours, self._thread.is_ours = self._is_ours, True
        try:
            yield
        finally:
            self._thread.is_ours = was_ours

    @property
    def _is_ours(self) -> bool:
        return getattr(self._thread, "is_ours", False)

    def _before(self, change: Change, path: str | None) -> None:
        if path is None or self._is_ours or path.startswith((*_NOT_THE_USERS, *self._own_folder)):
            return
        if "__pycache__" not in path and not _is_our_output(path):
            with self._unheard(), self._lock:
                self._originals.before(change, path)

    def _open(self, path: Any, mode: Any, flags: int, folder: int | None = None) -> None:
        if not flags & _WRITING or isinstance(path, int):
            return
        if flags & os.O_EXCL:
            self._create(path, folder)
        elif not os.path.isdir(target := _followed(path, folder) or "."):
            change = self._append if flags & os.O_APPEND else Change.EDIT
            self._before(Change.TRUNCATE if flags & os.O_TRUNC else change, target)

    def _open_in_folder(self, original: Callable[..., int]) -> Callable[..., int]:
        """The audit event of `os.open` does not say which folder a relative path is in."""

        def open_in_folder(path: Any, flags: int, mode: int = 0o777, *, dir_fd: Any = None) -> int:
            if dir_fd is None:
                return original(path, flags, mode)
            self._open(path, None, flags, dir_fd)
            with self._unheard():
                return original(path, flags, mode, dir_fd=dir_fd)

        stand_in = functools.update_wrapper(open_in_folder, original)
        if original in os.supports_dir_fd:
            os.supports_dir_fd.add(stand_in)
        return stand_in

    def _create(self, path: Any, folder: int | None) -> None:
        if (name := _named(path, folder)) and not os.path.lexists(name):
            self._before(Change.RELINK, name)

    def _relink(self, path: Any, folder: int) -> None:
        if (name := _named(path, folder)) and os.path.lexists(name):
            self._before(Change.RELINK, name)

    def _link(self, source: Any, target: Any, source_folder: int, target_folder: int) -> None:
        """A write to the new name would change the file under its old one."""
        self._relink(source, source_folder)
        self._create(target, target_folder)

    def _rename(self, source: Any, target: Any, source_folder: int, target_folder: int) -> None:
        old, new = _named(source, source_folder), _named(target, target_folder)
        if old is None or new is None or not os.path.lexists(old):
            return
        for path in _tree(old):
            self._before(Change.RELINK, path)
            self._before(Change.RELINK, new + path.removeprefix(old))

    def _wrap_writers(self, module: ModuleType) -> None:
        wrapped: dict[Any, Any] = {}  # one function under two names has to stay one
        for dotted, position, keyword in _COMPILED_WRITERS[module.__name__]:
            *owners, name = dotted.split(".")
            with suppress(AttributeError):  # not in this version
                owner = functools.reduce(getattr, owners, module)
                write = getattr(owner, name)
                wrapped.setdefault(write, self._announcing(write, position, keyword))
                setattr(owner, name, wrapped[write])

    def _announcing(self, write: Callable[..., Any], position: int, keyword: str) -> Any:
        @functools.wraps(write)
        def announce_and_write(*args: Any, **kwargs: Any) -> Any:
            path = args[position] if len(args) > position else kwargs.get(keyword)
            if isinstance(path, str | os.PathLike) and not os.path.isdir(path):
                # Some writers follow a symbolic link, and some replace it.
                self._before(Change.TRUNCATE, _followed(path))
                self._before(Change.RELINK, _named(path))
            self.saving.add(threading.get_ident())
            try:
                return write(*args, **kwargs)
            finally:
                self.saving.discard(threading.get_ident())

        return announce_and_write


def _absolute(path: Any, folder: int | None) -> str | None:
    """None for a path that can't be placed; the call itself will then say what is wrong."""
    try:
        if isinstance(path, int):
            return _path_of(path)
        name = os.fsdecode(path)
        if "\0" in name or os.path.isabs(name):
            return None if "\0" in name else name
        return os.path.join(os.getcwd() if folder is None or folder < 0 else _path_of(folder), name)
    except (OSError, TypeError):
        return None


def _path_of(descriptor: int) -> str:
    if sys.platform == "darwin":
        import fcntl

        return os.fsdecode(fcntl.fcntl(descriptor, fcntl.F_GETPATH, bytes(1024)).rstrip(b"\0"))
    return os.readlink(f"/proc/self/fd/{descriptor}")


def _followed(path: Any, folder: int | None = None) -> str | None:
    """The file that a write to `path` reaches."""
    name = _absolute(path, folder)
    return name and os.path.realpath(name)


def _named(path: Any, folder: int | None = None) -> str | None:
    """The entry that `path` names in its folder, which may be a symbolic link."""
    if (name := _absolute(path, folder)) is None:
        return None
    parent, last = os.path.split(name.rstrip(os.sep))
    return os.path.normpath(os.path.join(os.path.realpath(parent), last))


def _tree(top: str) -> Iterator[str]:
    yield top
    for parent, folders, files in () if os.path.islink(top) else os.walk(top):
        yield from (os.path.join(parent, name) for name in (*folders, *files))


def _is_our_output(path: str) -> bool:
    """As with `> log.txt`: the report is about to be printed into this file."""
    with suppress(OSError):
        return any(os.path.samestat(os.stat(path), os.fstat(stream)) for stream in (1, 2))
    return False
