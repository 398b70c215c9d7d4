"""The `full` and `concise` formats, in the manner of a compiler."""

from __future__ import annotations

from collections.abc import Iterator

from rich.text import Text

from gradproof.report import wording
from gradproof.report.excerpt import Line, diff, excerpt
from gradproof.report.model import Finding, GradientPath, Report
from gradproof.report.terminal.screen import Screen
from gradproof.report.terminal.table import table
from gradproof.source.location import Location

_FRAME = "bold blue"
_SEVERITY = {"error": "bold red", "warning": "bold yellow", "note": "bold cyan"}
_SIGN = {"-": "red", "+": "green"}
_STATUS = {
    "clean": ("ok", "bold green"),
    "findings": ("failed", "bold red"),
    "script-failed": ("failed", "bold red"),
    "nothing-watched": ("unchecked", "bold yellow"),
    "internal-error": ("unchecked", "bold red"),
}


def full(report: Report, screen: Screen, verbose: bool, notes_hint: str) -> Iterator[Text]:
    """Tracebacks, findings, the table, and last the verdict, where the eye lands."""
    yield from tracebacks(report, screen)
    for finding in wording.listed(report, verbose):
        yield from _finding(finding, report, screen, verbose)
        yield Text()
    if report.parameters and (verbose or report.status == "clean"):
        yield from table(report.parameters, screen, 60 if verbose else 12)
        yield Text()
    if report.unobserved:
        yield from _unobserved(report, screen)
        yield Text()
    yield from verdict(report, screen, "" if verbose else notes_hint)


def concise(report: Report, screen: Screen, verbose: bool, notes_hint: str) -> Iterator[Text]:
    """One unwrapped line for each finding, as editors read them."""
    yield from tracebacks(report, screen)
    for finding in wording.listed(report, verbose):
        where = screen.text(f"{finding.location}: ", "bold")
        yield where + _title(finding, screen) + screen.text(finding.message)
    yield from _unobserved(report, screen)
    yield from verdict(report, screen, "" if verbose else notes_hint)


def tracebacks(report: Report, screen: Screen) -> Iterator[Text]:
    for traceback in filter(None, (report.script_error, report.internal_error)):
        yield from map(screen.text, traceback.rstrip().replace("\r\n", "\n").split("\n"))
        yield Text()


def verdict(report: Report, screen: Screen, notes_hint: str = "") -> Iterator[Text]:
    word, style = _STATUS[report.status]
    if report.status == "findings" and wording.listed(report)[0].severity == "warning":
        style = _SEVERITY["warning"]
    lead = screen.text(f"{word}: ", style)
    yield from screen.wrap(lead, screen.text(wording.headline(report), "bold"))
    facts = wording.facts(report)
    if notes := sum(not finding.fails for finding in report.findings):
        facts.append(wording.count(notes, "note") + (f" ({notes_hint})" if notes_hint else ""))
    if facts:
        yield from screen.wrap(Text(" " * len(lead)), screen.text(", ".join(facts), "dim"))


def gradient_path(path: GradientPath, screen: Screen) -> Iterator[Text]:
    """From the parameter towards the loss."""
    verb, style = ("reaches", "bold green") if path.reached else ("does not reach", "bold red")
    title = Text.assemble("the gradient ", (verb, style), " ", screen.text(path.parameter, "bold"))
    yield from screen.wrap(Text(), title)
    gutter = max((len(str(step.location.end_line)) for step in path.lines), default=1)
    for index, step in enumerate(path.lines, 1):
        stops = index == len(path.lines) and not path.reached
        yield from _snippet(step.location, step.label, style if stops else _FRAME, gutter, screen)


def _unobserved(report: Report, screen: Screen) -> Iterator[Text]:
    for blind_spot in report.unobserved:
        yield from screen.wrap(screen.text("not seen: ", "bold yellow"), screen.text(blind_spot))


def _title(finding: Finding, screen: Screen) -> Text:
    name = screen.text(f"{finding.severity}[{finding.rule}]", _SEVERITY[finding.severity])
    return name + Text(": ")


def _finding(finding: Finding, report: Report, screen: Screen, verbose: bool) -> Iterator[Text]:
    hunks = diff(finding.edits)
    numbers = [finding.location.end_line, *(ln.number or 0 for h in hunks for ln in h.lines)]
    gutter = len(str(max(numbers)))
    bullet = screen.text(f"{'':{gutter}} = ", _FRAME)

    title = _title(finding, screen) + screen.text(finding.message, "bold")
    yield from screen.wrap(Text(), title, Text("  "))
    style = _SEVERITY[finding.severity]
    yield from _snippet(finding.location, finding.label, style, gutter, screen)
    for line in wording.evidence(finding, report, None if verbose else 6):
        yield from screen.wrap(bullet, screen.text(line))
    if finding.fix:
        yield from screen.wrap(
            bullet, screen.text("fix: ", "bold green") + screen.text(finding.fix)
        )
    for hunk in hunks:
        if hunk.file != finding.location.file:
            yield _arrow(f"{hunk.file}:{hunk.lines[0].number}", gutter, screen)
        for code, _, _ in _fitted(hunk.lines, "", gutter, screen):
            yield code


def _arrow(where: str, gutter: int, screen: Screen) -> Text:
    return screen.text(f"{'':{gutter}}--> ", _FRAME) + screen.text(where)


def _snippet(
    where: Location, label: str, style: str, gutter: int, screen: Screen
) -> Iterator[Text]:
    """A location, its source, carets under the span, and the label after or below them."""
    yield _arrow(str(where), gutter, screen)
    margin = screen.text(f"{'':{gutter}} | ", _FRAME)
    words = screen.text(label, style)
    lines = list(_fitted(excerpt(where), style, gutter, screen))
    for index, (code, start, length) in enumerate(lines, 1):
        yield code
        carets = margin + Text(" " * start) + screen.text("^" * length, style)
        fits = screen.width is None or carets.cell_len + 1 + words.cell_len <= screen.width
        if index == len(lines) and fits:
            yield carets + Text(" ") + words
            return
        if length:
            yield carets
    if label:
        yield from screen.wrap(margin, words, margin)


def _fitted(
    lines: list[Line], style: str, gutter: int, screen: Screen
) -> Iterator[tuple[Text, int, int]]:
    """Each numbered line, cut to the screen around its mark, and the mark's start and length."""
    texts, marks = [], []
    for line in lines:
        plain = _SIGN.get(line.sign, "")
        marked = f"bold underline {plain}" if line.sign else style
        pieces = [screen.text(text, marked if mark else plain) for text, mark in line.parts]
        first = next((i for i, (_, mark) in enumerate(line.parts) if mark), 0)
        start = sum(map(len, pieces[:first]))
        texts.append(Text().join(pieces))
        marks.append((start, start + len(pieces[first]) if pieces else 0))

    room = screen.width and screen.width - gutter - 3
    skip = 0
    if room and any(text.cell_len > room for text in texts):
        # Indentation goes first. More goes only if the mark would otherwise be out of sight.
        indents = [len(t.plain) - len(t.plain.lstrip()) for t in texts if t.plain.strip()]
        start, end = marks[0]
        indent = min(indents, default=0)
        hidden = texts[0][indent:end].cell_len > room - 3
        skip = max(indent, start - room // 4) if hidden else indent

    for line, text, (start, end) in zip(lines, texts, marks, strict=True):
        if line.number is None:
            yield screen.text("...", _FRAME), 0, 0
            continue
        dots = screen.text("..." if text.plain[:skip].strip() else "", "dim")
        offset = dots.cell_len + text[skip : max(start, skip)].cell_len
        length = text[max(start, skip) : max(end, skip)].cell_len
        shown = dots + text[skip:]
        if room and shown.cell_len > room:
            shown.truncate(room - 3)
            shown.append("...", "dim")
            offset, length = min(offset, room - 1), max(min(length, room - offset), 1)
        frame = f"bold {_SIGN[line.sign]}" if line.sign else _FRAME
        number = screen.text(f"{line.number:{gutter}} {line.sign or '|'} ", frame)
        yield number + shown, offset, length
