"""Tells the keeper of a Python process's file calls, where the system can't.

Python announces its own calls as audit events, however they were imported, and NumPy and pickle
use those. Libraries that write from compiled code are wrapped one by one.
"""

from __future__ import annotations

import builtins
import functools
import io
import json
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Client
from types import ModuleType
from typing import Any

from gradproof._torch.patches import OnImport, Patch
from gradproof.runner.files import commands
from gradproof.runner.files.logs import Chunk

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_EDITING = os.O_RDWR | os.O_CREAT
_HDF5_FLAGS = {"r": 0, "w": _WRITING}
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
    "h5py": [("File.__init__", 1, "name")],
    "pyarrow.parquet": [("ParquetWriter.__init__", 1, "where")],
    "pyarrow.feather": [("write_feather", 1, "dest")],
    "pyarrow.csv": [("write_csv", 1, "output_file")],
    "polars": [("DataFrame.write_parquet", 1, "file"), ("DataFrame.write_csv", 1, "file")],
    "cv2": [("imwrite", 0, "filename")],
}


class Writers:
    """The hooks of one process. Its forks inherit them."""

    def __init__(self, address: str, own_folder: str) -> None:
        self._address, self._own_folder = address, own_folder
        self._thread = threading.local()

    def install(self) -> None:
        tell = self._tell
        handlers: dict[str, Callable[..., None]] = {
            "open": self._open,
            "os.truncate": lambda path, _: tell("truncate", _absolute(path)),
            "os.remove": lambda *at: tell("remove", _absolute(*at)),
            "os.rmdir": lambda *at: tell("remove", _absolute(*at)),
            "os.mkdir": lambda path, _, folder: tell("create", _absolute(path, folder)),
            "os.symlink": lambda _, *at: tell("create", _absolute(*at)),
            "os.link": lambda a, b, x, y: tell("link", _absolute(a, x), _absolute(b, y)),
            "os.rename": lambda a, b, x, y: tell("rename", _absolute(a, x), _absolute(b, y)),
            "os.chmod": lambda path, _, folder: tell("touch", _absolute(path, folder)),
            "os.utime": lambda path, *rest: tell("touch", _absolute(path, rest[-1])),
            "_winapi.CopyFile2": lambda _, path, *rest: self._guess([(_absolute(path), True)]),
            "sqlite3.connect": self._connect,
            "os.system": lambda line: self._guess(commands.named(line, os.getcwd())),
            "subprocess.Popen": lambda _, words, folder, __: self._guess(
                commands.named(words, _absolute(folder or ".") or ".")
            ),
        }

        def hook(event: str, arguments: tuple[Any, ...]) -> None:
            if event in handlers and not getattr(self._thread, "is_busy", False):
                handlers[event](*arguments)

        sys.addaudithook(hook)
        Patch(os, "open", self._open_in_folder).apply()
        announcing_open = self._announcing_appends(io.open)
        for owner in (builtins, io):
            Patch(owner, "open", lambda _: announcing_open).apply()
        for name in _COMPILED_WRITERS:
            OnImport(name, self._wrap_writers)

    def _tell(self, call: str, *arguments: Any, caller: str = "") -> None:
        if None in arguments or (arguments and arguments[0].startswith(self._own_folder)):
            return
        caller = caller or f"{os.getpid()}-{threading.get_ident()}"
        error = 0
        # Without an answer, the run is over.
        with suppress(OSError, EOFError), self._unheard(), Client(self._address) as keeper:
            keeper.send_bytes(json.dumps([caller, "", call, *arguments]).encode())
            error = int(keeper.recv_bytes())
        if error:
            raise OSError(error, os.strerror(error), arguments[0])

    @contextmanager
    def _unheard(self) -> Iterator[None]:
        was_busy, self._thread.is_busy = getattr(self._thread, "is_busy", False), True
        try:
            yield
        finally:
            self._thread.is_busy = was_busy

    def _guess(self, named: Iterable[tuple[str | None, bool]]) -> None:
        for path, edits in named:
            self._tell("guess", path, edits)

    def _open(self, path: Any, mode: Any, flags: int, folder: int | None = None) -> None:
        if flags & _WRITING and not isinstance(path, int):
            is_heard = mode is not None and getattr(self._thread, "hears_appends", False)
            self._tell("open", _absolute(path, folder), flags if is_heard else flags & ~os.O_APPEND)

    def _connect(self, database: Any) -> None:
        if (path := _absolute(database)) and not path.endswith((":memory:", os.sep)):
            self._guess((path + suffix, True) for suffix in ("-journal", "-wal", "-shm"))
            self._tell("open", path, _EDITING)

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

    def _announcing_appends(self, original: Callable[..., Any]) -> Callable[..., Any]:
        """Only text is sure to pass through `write`: compiled code takes a binary file's number."""

        def open(file: Any, mode: Any = "r", *args: Any, **kwargs: Any) -> Any:
            if mode not in ("a", "at", "a+") or not isinstance(file, str | os.PathLike):
                return original(file, mode, *args, **kwargs)
            self._thread.hears_appends = True
            try:
                opened = original(file, mode, *args, **kwargs)
            finally:
                self._thread.hears_appends = False
            raw: Any = weakref.proxy(opened.buffer.raw)
            path = _absolute(file)

            def write(data: bytes) -> int:
                self._tell("write", path, Chunk.of(bytes(data)))
                return os.write(raw.fileno(), data)

            def truncate(size: int | None = None) -> int:
                self._tell("truncate", path)
                os.ftruncate(raw.fileno(), size := raw.tell() if size is None else size)
                return size

            raw.write, raw.truncate = write, truncate
            return opened

        # As an attribute of a class it must not become a method, which the real one doesn't.
        return functools.update_wrapper(functools.partial(open), original)

    def _wrap_writers(self, module: ModuleType) -> None:
        wrapped: dict[Any, Any] = {}  # one function under two names has to stay one
        for dotted, position, keyword in _COMPILED_WRITERS[module.__name__]:
            *owners, name = dotted.split(".")
            with suppress(AttributeError):  # not in this version
                owner = functools.reduce(getattr, owners, module)
                write = getattr(owner, name)
                is_hdf5 = module.__name__ == "h5py"
                wrapped.setdefault(write, self._announcing(write, position, keyword, is_hdf5))
                setattr(owner, name, wrapped[write])

    def _announcing(
        self, write: Callable[..., Any], position: int, keyword: str, has_mode: bool
    ) -> Callable[..., Any]:
        @functools.wraps(write)
        def announce_and_write(*args: Any, **kwargs: Any) -> Any:
            path = args[position] if len(args) > position else kwargs.get(keyword)
            if not isinstance(path, str | os.PathLike):
                return write(*args, **kwargs)
            caller = os.urandom(8).hex()
            if has_mode:
                mode = args[position + 1] if len(args) > position + 1 else kwargs.get("mode", "r")
                self._tell("open", _absolute(path), _HDF5_FLAGS.get(mode, _EDITING), caller=caller)
            else:
                self._tell("save", _absolute(path), caller=caller)
            try:
                return write(*args, **kwargs)
            finally:
                self._tell("returned", caller=caller)

        return announce_and_write


def _absolute(path: Any, folder: int | None = None) -> str | None:
    """None for a path that can't be placed; the call itself will then say what is wrong."""
    try:
        if isinstance(path, int):
            return _path_of(path)
        name = os.fsdecode(path)
        if "\0" in name or name.startswith(("/dev/std", "/dev/fd/")):
            return None
        if os.path.isabs(name):
            return name
        return os.path.join(os.getcwd() if folder is None or folder < 0 else _path_of(folder), name)
    except (OSError, TypeError):
        return None


def _path_of(descriptor: int) -> str:
    if sys.platform == "darwin":
        import fcntl

        return os.fsdecode(fcntl.fcntl(descriptor, fcntl.F_GETPATH, bytes(1024)).rstrip(b"\0"))
    return os.readlink(f"/proc/self/fd/{descriptor}")
