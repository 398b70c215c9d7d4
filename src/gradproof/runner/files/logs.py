"""Files that the run only appends to. Other programs may append too, and their lines stay."""

from __future__ import annotations

import errno
import mmap
import os
import signal
import sys
import time
import zlib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import BinaryIO, NamedTuple

from gradproof.runner.files.states import Inode, Original, State
from gradproof.runner.files.store import AFTER, Store

_PATIENCE = 2.0  # seconds for another program to close a log


class Chunk(NamedTuple):
    """The bytes of one write, in a form that finds them again."""

    length: int
    head: str  # in hexadecimal
    checksum: int

    @classmethod
    def of(cls, data: bytes) -> Chunk:
        return cls(len(data), data[:32].hex(), zlib.crc32(data))


@dataclass
class Log:
    """One such file, and what the run has appended, with the file's size at that moment."""

    original: Original
    inode: Inode | None  # None until it exists
    chunks: list[tuple[int, Chunk]] = field(default_factory=list)

    def is_all_ours(self, now: State) -> bool:
        return self.original.is_new and now.size <= sum(chunk.length for _, chunk in self.chunks)

    def take_back(self, store: Store) -> str | None:
        """Move what the run has appended to the store, and return that place."""
        path, was, place = self.original.path, self.original.was, None
        if State.of(path).kind != "file":
            return None
        if self.chunks and os.path.getsize(path) > was.size:
            with open(path, "r+b", buffering=0) as file:
                place = self._cut_out(file, store)
        if os.path.getsize(path) == was.size:
            if self.original.is_new:
                os.unlink(path)
            elif place:
                with suppress(PermissionError):
                    os.utime(path, ns=(time.time_ns(), was.modified))
        return place

    def _cut_out(self, file: BinaryIO, store: Store) -> str | None:
        spans = self._spans(file)
        if not spans:
            return None
        start = spans[0][0]
        is_shared = start > self.original.was.size or _has_others_after(file, spans)
        if is_shared and not _lease(file):  # a line that came during the cut would be lost
            raise OSError(errno.EBUSY, "another program is writing to it too")
        spans = self._spans(file) if is_shared else spans
        if not spans:
            return None

        def save(_: str, place: str) -> None:
            with open(place, "wb") as ours:
                ours.writelines(_read(file, *span) for span in spans)

        place = store.put(self.original.path, AFTER, save)
        ends = [*(begin for begin, _ in spans[1:]), os.fstat(file.fileno()).st_size]
        others = [_read(file, span[1], end) for span, end in zip(spans, ends, strict=True)]
        file.seek(spans[0][0])
        file.writelines(others)
        file.truncate()
        return place

    def _spans(self, file: BinaryIO) -> list[tuple[int, int]]:
        """Where the run's bytes are now."""
        found: dict[int, int] = {}
        if not os.fstat(file.fileno()).st_size:
            return []
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            for offset, chunk in self.chunks:
                head, floor = bytes.fromhex(chunk.head), self.original.was.size
                # Another's line may have come just before it, or another check has cut its own out.
                for at in _occurrences(content, head, max(offset, floor), floor):
                    end = at + chunk.length
                    was_killed_in_it = at == offset and end > len(content)
                    if at not in found:
                        if was_killed_in_it or zlib.crc32(content[at:end]) == chunk.checksum:
                            found[at] = min(end, len(content))
                            break
        spans: list[tuple[int, int]] = []
        for begin, end in sorted(found.items()):
            if not spans or begin >= spans[-1][1]:
                spans.append((begin, end))
        return spans


def _occurrences(content: mmap.mmap, head: bytes, *starts: int) -> Iterator[int]:
    for at in starts:
        while (at := content.find(head, at)) >= 0:
            yield at
            at += 1


def _has_others_after(file: BinaryIO, spans: list[tuple[int, int]]) -> bool:
    return os.fstat(file.fileno()).st_size - spans[0][0] > sum(b - a for a, b in spans)


def _read(file: BinaryIO, begin: int, end: int) -> bytes:
    file.seek(begin)
    return file.read(end - begin)


def _lease(file: BinaryIO) -> bool:
    """Keep other programs from opening the file until it is closed. Fails if one has it open."""
    if sys.platform != "linux":
        return False
    import fcntl

    fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)  # the usual signal would end this process
    deadline = time.monotonic() + _PATIENCE
    while time.monotonic() < deadline:
        with suppress(OSError):
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_WRLCK)
            return True
        time.sleep(0.003)
    return False
