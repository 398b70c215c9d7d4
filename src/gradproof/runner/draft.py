"""Edits to the user's files, held in memory until they are proved."""

from __future__ import annotations

import difflib
import io
import os
import re
import tokenize
from dataclasses import dataclass, field
from pathlib import Path

from gradproof.report import Edit
from gradproof.runner.files.atomic import replace_file
from gradproof.source import files
from gradproof.source.location import Location

_LINE = re.compile(r"[^\r\n]*(?:\r\n|\r|\n)|[^\r\n]+")  # as Python counts them


class Unfit(Exception):
    """Says why an edit can't be made, or is not kept."""


@dataclass(frozen=True)
class Draft:
    """The bytes of each edited file by its real path: as they are on disk, and with the edits."""

    originals: dict[str, bytes] = field(default_factory=dict)
    sources: dict[str, bytes] = field(default_factory=dict)

    def edited(self, edits: list[Edit]) -> Draft:
        """A new draft. The edits' locations are those of this one."""
        originals, sources = dict(self.originals), dict(self.sources)
        for path in {os.path.realpath(edit.location.file) for edit in edits}:
            if path not in originals:
                originals[path] = sources[path] = _read(path)
            own = [edit for edit in edits if os.path.realpath(edit.location.file) == path]
            sources[path] = _apply(own, sources[path])
        return Draft(originals, sources)

    def place_in(self, earlier: Draft, where: Location) -> tuple[str, int]:
        """The file and the line that a location in this draft had in an earlier one."""
        path = os.path.realpath(where.file)
        if path in self.sources:
            old = earlier.sources.get(path, self.originals[path]).splitlines()
            matcher = difflib.SequenceMatcher(None, old, self.sources[path].splitlines(), False)
            for _, old_start, old_end, start, end in matcher.get_opcodes():
                if start < where.line <= end:
                    return path, min(old_start + where.line - start, max(old_end, old_start + 1))
        return path, where.line

    def patch(self, root: str) -> bytes:
        """A unified diff for `git apply` or `patch -p1`, in the files' own bytes."""
        lines: list[bytes] = []
        for path in sorted(self.sources):
            name = os.fsencode(Path(os.path.relpath(path, root)).as_posix())
            name += b"\t" if b" " in name else b""
            old, new = (io.BytesIO(s[path]).readlines() for s in (self.originals, self.sources))
            lines += difflib.diff_bytes(difflib.unified_diff, old, new, b"a/" + name, b"b/" + name)
        unended = b"\n\\ No newline at end of file\n"
        return b"".join(line if line.endswith(b"\n") else line + unended for line in lines)

    def save(self) -> None:
        for path, original in self.originals.items():
            if not os.access(path, os.W_OK):
                raise Unfit(f"{path} is read-only")
            if _read(path) != original:
                raise Unfit(f"{path} was changed while the fixes were tried")
        for path, source in self.sources.items():
            try:
                replace_file(Path(path), source)
            except OSError as error:
                raise Unfit(f"{path} can't be written: {error.strerror}") from None


def _read(path: str) -> bytes:
    if files.is_library(path):
        raise Unfit("it is in an installed library")
    try:
        return Path(path).read_bytes()
    except OSError:
        raise Unfit("its code is not in a file of its own") from None


def _apply(edits: list[Edit], source: bytes) -> bytes:
    encoding, _ = tokenize.detect_encoding(io.BytesIO(source).readline)
    text = source.decode(encoding)
    lines = [*_LINE.findall(text), ""]  # an edit may end after the last line
    newline = next(iter(re.findall(r"\r\n|\r|\n", text)), "\n")

    def offset(line: int, column: int) -> int:
        return sum(map(len, lines[: line - 1])) + column - 1

    for edit in sorted(edits, key=lambda e: (e.location.line, e.location.column), reverse=True):
        where = edit.location
        spanned = (line.rstrip("\r\n") for line in lines[where.line - 1 : where.end_line])
        if "\n".join(spanned) != where.source:
            raise Unfit("the file has changed since it ran")
        start, end = offset(where.line, where.column), offset(where.end_line, where.end_column)
        text = text[:start] + edit.replacement.replace("\n", newline) + text[end:]
    return text.encode(encoding)
