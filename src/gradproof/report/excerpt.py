"""Source lines with the parts that matter marked: a location's span, or what a fix changes."""

from __future__ import annotations

import difflib
import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass

from gradproof.report.model import Edit
from gradproof.source.location import Location

Part = tuple[str, bool]  # some text, and whether it is marked

_LONGEST_EXCERPT = 7
_TOKEN = re.compile(r"\w+|.", re.DOTALL)


@dataclass(frozen=True)
class Line:
    """One numbered line of source."""

    number: int | None  # None stands for lines left out
    parts: list[Part]
    sign: str = ""  # "-" or "+" in a diff

    @property
    def text(self) -> str:
        return "".join(text for text, _ in self.parts)


@dataclass(frozen=True)
class Hunk:
    """Neighbouring lines of one file, before and after a fix."""

    file: str
    lines: list[Line]


def excerpt(location: Location) -> list[Line]:
    """The lines of a span; none if the source could not be read."""
    if not location.source.strip():
        return []
    lines = []
    for number, text in enumerate(location.source.split("\n"), location.line):
        margin = len(text) - len(text.lstrip())
        start = max(location.column - 1, 0) if number == location.line else margin
        end = max(location.end_column - 1, start) if number == location.end_line else len(text)
        parts = [(text[:start], False), (text[start:end], True), (text[end:], False)]
        lines.append(Line(number, parts))
    if len(lines) > _LONGEST_EXCERPT:
        return [*lines[:3], Line(None, []), *lines[-2:]]
    return lines


def diff(edits: list[Edit]) -> list[Hunk]:
    """The lines before and after the edits. Edits that share a line make one hunk."""
    return [_hunk(group) for group in _touching(edits) if group[0].location.source.strip()]


def indent(lines: list[Line]) -> int:
    """How many characters of indentation the lines have in common."""
    return min((len(t) - len(t.lstrip()) for line in lines if (t := line.text).strip()), default=0)


def _touching(edits: list[Edit]) -> Iterator[list[Edit]]:
    group: list[Edit] = []
    for edit in sorted(edits, key=lambda e: (e.location.file, e.location.line, e.location.column)):
        last = group[-1].location if group else None
        if last and (last.file != edit.location.file or last.end_line < edit.location.line):
            yield group
            group = []
        group.append(edit)
    if group:
        yield group


def _hunk(edits: list[Edit]) -> Hunk:
    first = edits[0].location
    source: dict[int, str] = {}
    for edit in edits:
        source.update(enumerate(edit.location.source.split("\n"), edit.location.line))

    def offset(line: int, column: int) -> int:
        return sum(len(text) + 1 for number, text in source.items() if number < line) + column - 1

    before = after = "\n".join(source.values())
    for edit in reversed(edits):
        span = edit.location
        start, end = offset(span.line, span.column), offset(span.end_line, span.end_column)
        after = after[:start] + edit.replacement + after[end:]

    old, new = _TOKEN.findall(before), _TOKEN.findall(after)
    removed: list[Part] = []
    added: list[Part] = []
    for change, i, j, k, m in difflib.SequenceMatcher(None, old, new).get_opcodes():
        removed.append(("".join(old[i:j]), change != "equal"))
        added.append(("".join(new[k:m]), change != "equal"))
    return Hunk(first.file, _lines(removed, first.line, "-") + _lines(added, first.line, "+"))


def _lines(parts: list[Part], first: int, sign: str) -> list[Line]:
    numbers = itertools.count(first)
    lines = [Line(next(numbers), [], sign)]
    for text, marked in parts:
        for index, piece in enumerate(text.split("\n")):
            if index:
                lines.append(Line(next(numbers), [], sign))
            lines[-1].parts.append((piece, marked))
    return lines
