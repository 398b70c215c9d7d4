"""File names as the reader knows them."""

from __future__ import annotations

import dataclasses
import functools
import ntpath
import os
import posixpath
import sys
from contextlib import suppress
from pathlib import PurePath, PurePosixPath, PureWindowsPath
from typing import Any, TypeVar, cast

from gradproof.report.model import Restored
from gradproof.source.location import Location

T = TypeVar("T")


def shorten(data: T, root: str | None = None) -> T:
    """A copy of a report, or of any part of one, with every file under its short name."""
    if root is None:
        with suppress(OSError):  # the working directory may have been deleted
            root = os.getcwd()
    name = functools.cache(lambda file: short_name(file, root or ""))

    def visit(value: Any) -> Any:
        if isinstance(value, Location):
            return dataclasses.replace(value, file=name(value.file))
        if isinstance(value, Restored):
            return Restored(name(value.path), value.kept_at and name(value.kept_at))
        if isinstance(value, list):
            return [visit(item) for item in value]
        if dataclasses.is_dataclass(value):
            return cast(Any, type(value))(**{k: visit(v) for k, v in vars(value).items()})
        return value

    return cast(T, visit(data))


def short_name(file: str, root: str) -> str:
    """A notebook cell's label, a path relative to `root`, or else the whole path."""
    if cell := _cell_label(file):
        return cell
    path = pure_path(file)
    if ".." in path.parts:
        path = pure_path(root) / path
        file = (ntpath if path.drive else posixpath).normpath(str(path))
        path = pure_path(file)
    return path.relative_to(root).as_posix() if root and path.is_relative_to(root) else file


def common_folder(files: list[str]) -> str:
    """The innermost folder that holds them all; empty if that is only the root of a disk."""
    shared = os.path.commonprefix([pure_path(file).parent.parts for file in files])
    folder = type(pure_path(files[0]))(*shared)
    return str(folder) if folder.name else ""


def pure_path(file: str) -> PurePath:
    """A saved report may come from another operating system."""
    windows = PureWindowsPath(file)
    return windows if windows.drive else PurePosixPath(file)


def _cell_label(file: str) -> str | None:
    get_ipython = getattr(sys.modules.get("IPython"), "get_ipython", None)
    shell = get_ipython and get_ipython()
    describe = shell and getattr(shell.compile, "format_code_name", None)
    label = describe and describe(file)
    return " ".join(label) if label else None
