"""A span of the user's source, with its text."""

from __future__ import annotations

import itertools
import linecache
from dataclasses import dataclass
from types import CodeType


@dataclass(frozen=True)
class Location:
    """A span of source. Lines and columns count characters from 1; `end_column` is exclusive."""

    file: str
    line: int
    column: int
    end_line: int
    end_column: int
    source: str = ""  # the whole lines of the span, so that a saved report needs no files

    def __str__(self) -> str:
        return f"{self.file}:{self.line}:{self.column}"


def locate(code: CodeType, offset: int) -> Location:
    """The span of the instruction at `offset`, which is a frame's `f_lasti`."""
    positions = itertools.islice(code.co_positions(), max(offset, 0) // 2, None)
    line, end_line, start, end = next(positions, (None, None, None, None))
    line = line or code.co_firstlineno
    return span(code.co_filename, line, start, end_line or line, end)


def span(file: str, line: int, start: int | None, end_line: int, end: int | None) -> Location:
    """A location from the UTF-8 byte offsets that `ast` and code objects give."""
    lines = [linecache.getline(file, n).rstrip("\r\n") for n in range(line, end_line + 1)]
    indent = len(lines[0]) - len(lines[0].lstrip())
    column = indent if start is None else _characters(lines[0], start)
    end_column = len(lines[-1]) if end is None else _characters(lines[-1], end)
    return Location(file, line, column + 1, end_line, end_column + 1, "\n".join(lines))


def _characters(line: str, offset: int) -> int:
    return len(line.encode()[:offset].decode(errors="ignore")) if line else offset
