"""Copying and comparing the bytes of large files, without filling the holes of sparse ones."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterator
from contextlib import suppress
from typing import BinaryIO

_BLOCK = 2**20


def size_on_disk(status: os.stat_result) -> int:
    return min(status.st_size, getattr(status, "st_blocks", status.st_size) * 512)


def copy(source: str, target: str) -> None:
    """With its mode, times and owner. `target` appears only when it is whole."""
    draft, zeros = f"{target}.{os.getpid()}.part", bytes(_BLOCK)
    try:
        with open(source, "rb") as old, open(draft, "wb") as new:
            for offset, block in _blocks(old):
                if block != zeros:
                    new.seek(offset)
                    new.write(block)
            new.truncate(old.tell())
        copy_metadata(source, draft)
        os.replace(draft, target)
    finally:
        with suppress(FileNotFoundError):
            os.unlink(draft)


def copy_metadata(source: str, target: str) -> None:
    status = os.stat(source)
    with suppress(PermissionError, AttributeError):
        os.chown(target, status.st_uid, status.st_gid)
    shutil.copystat(source, target)


def write_back(source: str, target: str) -> None:
    """In place, so that its other names and whoever has it open see the old bytes too."""
    with open(source, "rb") as old, open(target, "r+b") as new:
        new.truncate(os.path.getsize(source))
        for offset, block in _blocks(old):
            new.seek(offset)
            if new.read(len(block)) != block:
                new.seek(offset)
                new.write(block)


def _blocks(file: BinaryIO) -> Iterator[tuple[int, bytes]]:
    while block := file.read(_BLOCK):
        yield file.tell() - len(block), block
