"""The `full` and `concise` formats, in the manner of a compiler."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import NamedTuple

from rich.text import Text

from gradproof.report import course, module_groups, terms, wording
from gradproof.report.excerpt import Line, diff, excerpt
from gradproof.report.model import Finding, GradientPath, Report
from gradproof.report.terminal.curves import curve_lines
from gradproof.report.terminal.screen import Screen
from gradproof.report.terminal.table import course_table, parameter_table
from gradproof.source.location import Location

_HAS_ADVICE = re.compile(r"--\w|gradproof|\brank")
_FRAME = "bold blue"
_SEVERITY = {"error": "bold red", "warning": "bold yellow", "note": "bold cyan"}
_SIGN = {"-": "red", "+": "green"}
TONES = {**_SEVERITY, "ok": "bold green"}


def full(report: Report, screen: Screen, verbose: bool, notes_hint: str) -> Iterator[Text]:
    """Tracebacks, findings, the tables, and last the verdict, where the eye lands."""
    yield from tracebacks(report, screen)
    yield from findings_lines(wording.listed(report, verbose), report, screen, verbose)
    yield from closing(report, screen, verbose, notes_hint)


def findings_lines(
    findings: list[Finding], report: Report, screen: Screen, verbose: bool
) -> Iterator[Text]:
    for finding in findings:
        yield from finding_lines(finding, report, screen, verbose)
        yield Text()


def closing(report: Report, screen: Screen, verbose: bool, notes_hint: str) -> Iterator[Text]:
    """All that follows the findings."""
    report = module_groups.with_readable_names(report)
    is_alone = not any(finding.is_shown for finding in report.findings)
    rows = 60 if verbose else 12 if is_alone else 5  # a table must not push a finding out of sight
    has_table = report.parameters and (verbose or report.verdict == "ok")
    sections = (
        parameter_table(report.parameters, screen, rows) if has_table else [],
        _terms(report, screen, None if verbose else rows if is_alone else 3),
        curve_lines(report.learning, screen),
        course_table(report, screen, rows),
        _unobserved(report, screen, not verbose and notes_hint.startswith("use")),
    )
    for lines in filter(None, map(list, sections)):
        yield from lines
        yield Text()
    yield from verdict(report, screen, "" if verbose else notes_hint, None if verbose else 4)


def concise(report: Report, screen: Screen, verbose: bool, notes_hint: str) -> Iterator[Text]:
    yield from tracebacks(report, screen)
    yield from one_line_each(report, screen, verbose)
    report = module_groups.with_readable_names(report)
    # These lines don't start with a location, or an editor would list them as problems.
    yield from (screen.text(f"loss: {line}") for line in terms.sentences(report))
    for line in course.sentences(report.course) if report.course else []:
        yield screen.text(f"over the run: {line}")
    yield from curve_lines(report.learning, screen)
    yield from _unobserved(report, screen, False)
    yield from verdict(report, screen, "" if verbose else notes_hint, None if verbose else 4)


def tracebacks(report: Report, screen: Screen) -> Iterator[Text]:
    for traceback in filter(None, (report.script_error, report.internal_error)):
        yield from map(screen.text, traceback.rstrip().replace("\r\n", "\n").split("\n"))
        yield Text()


def not_restored(report: Report, screen: Screen) -> Iterator[Text]:
    for file in report.not_restored:
        yield from screen.wrap(screen.text("could not put back: ", "bold red"), screen.text(file))


def verdict(
    report: Report, screen: Screen, notes_hint: str = "", most_files: int | None = 4
) -> Iterator[Text]:
    """The last lines of a report, which are also shown when the rest goes to a file."""
    if report.restored:
        files = screen.text(wording.restored(report, most_files))
        yield from screen.wrap(screen.text("put back: ", "bold cyan"), files)
    yield from not_restored(report, screen)
    lead = screen.text(f"{report.verdict}: ", TONES[wording.tone(report)])
    yield from screen.wrap(lead, screen.text(wording.headline(report), "bold"))
    facts = wording.facts(report)
    if notes := sum(not finding.is_shown for finding in report.findings):
        facts.append(wording.count(notes, "note") + (f" ({notes_hint})" if notes_hint else ""))
    for line in filter(None, [", ".join(facts), *wording.unreached(report)]):
        yield from screen.wrap(Text(" " * len(lead)), screen.text(line, "dim"))


def one_line_each(report: Report, screen: Screen, verbose: bool = False) -> Iterator[Text]:
    """One unwrapped line for each finding, as editors read them."""
    for finding in wording.listed(report, verbose):
        where = screen.text(f"{finding.location}: ", "bold")
        onset = f" ({onset})" if (onset := wording.onset(finding)) else ""
        cause = f": {finding.label}" if finding.label else ""
        words = "; ".join([finding.message + onset + cause, *wording.fix_lines(finding)[:1]])
        yield where + _title(finding, screen) + screen.text(words)


def gradient_path(path: GradientPath, screen: Screen) -> Iterator[Text]:
    """From the parameter towards the loss."""
    verb, style = ("reaches", "bold green") if path.reached else ("does not reach", "bold red")
    title = Text.assemble("the gradient ", (verb, style), " ", screen.text(path.parameter, "bold"))
    yield from screen.wrap(Text(), title)
    gutter = max((len(str(step.location.end_line)) for step in path.lines), default=1)
    for index, step in enumerate(path.lines, 1):
        stops = index == len(path.lines) and not path.reached
        yield from snippet(step.location, step.label, style if stops else _FRAME, gutter, screen)


def _terms(report: Report, screen: Screen, limit: int | None) -> Iterator[Text]:
    if report.terms:
        yield screen.text(f"the loss has {wording.count(len(report.terms), 'term')}", "bold")
    described = terms.descriptions(report)
    for term, reach, numbers in described[:limit]:
        where = screen.text(f"{wording.place(term.location)}  ", _FRAME)
        yield from screen.wrap(Text("  "), where + screen.text(terms.code(term), "bold"))
        for line in filter(None, (reach, numbers)):
            yield from screen.wrap(Text("    "), screen.text(line))
        if term.note:
            yield from screen.wrap(screen.text("    note: ", "bold"), screen.text(term.note))
    if limit and len(described) > limit:
        yield screen.text(f"  and {len(described) - limit:,} more", "dim")


def _unobserved(report: Report, screen: Screen, is_brief: bool) -> Iterator[Text]:
    """In brief, what the user can do nothing about is only counted."""
    every = wording.not_seen(report)
    minor = [line for line in report.unobserved if is_brief and not _HAS_ADVICE.search(line)]
    more = [f"{wording.count(len(minor), 'part')} of the run (use --verbose)"] * bool(minor)
    for blind_spot in [line for line in every if line not in minor] + more:
        yield from screen.wrap(screen.text("not seen: ", "bold yellow"), screen.text(blind_spot))


def _title(finding: Finding, screen: Screen) -> Text:
    name = screen.text(f"{finding.severity}[{finding.rule}]", _SEVERITY[finding.severity])
    return name + Text(": ")


def finding_lines(
    finding: Finding, report: Report, screen: Screen, verbose: bool
) -> Iterator[Text]:
    hunks = diff(finding.edits)
    numbers = [finding.location.end_line, *(ln.number or 0 for h in hunks for ln in h.lines)]
    gutter = len(str(max(numbers)))
    bullet = screen.text(f"{'':{gutter}} = ", _FRAME)

    title = _title(finding, screen) + screen.text(finding.message, "bold")
    yield from screen.wrap(Text(), title, Text("  "))
    style = _SEVERITY[finding.severity]
    yield from snippet(finding.location, finding.label, style, gutter, screen)
    for line in wording.evidence(finding, report, None if verbose else 6):
        yield from screen.wrap(bullet, screen.text(line))
    if finding.fix:
        yield from screen.wrap(
            bullet, screen.text("fix: ", "bold green") + screen.text(finding.fix)
        )
    if finding.fix_is_unsafe:
        yield from screen.wrap(bullet, screen.text(wording.UNSAFE_EDIT))
    for hunk in hunks:
        if hunk.file != finding.location.file:
            yield _arrow(f"{hunk.file}:{hunk.lines[0].number}", gutter, screen)
        for code, _, _ in _fitted(hunk.lines, "", gutter, screen):
            yield code


def _arrow(where: str, gutter: int, screen: Screen) -> Text:
    return screen.text(f"{'':{gutter}}--> ", _FRAME) + screen.text(where)


def snippet(where: Location, label: str, style: str, gutter: int, screen: Screen) -> Iterator[Text]:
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
    styled = [_styled(line, style, screen) for line in lines]
    room = screen.width and screen.width - gutter - 3
    skip = _columns_to_skip(styled, room) if room else 0
    for line, marked in zip(lines, styled, strict=True):
        if line.number is None:
            yield screen.text("...", _FRAME), 0, 0
            continue
        frame = f"bold {_SIGN[line.sign]}" if line.sign else _FRAME
        number = screen.text(f"{line.number:{gutter}} {line.sign or '|'} ", frame)
        shown, offset, length = _cropped(marked, skip, room)
        yield number + shown, offset, length


class _Marked(NamedTuple):
    """A line of code in its colours, and the characters that its first mark covers."""

    text: Text
    start: int
    end: int


def _styled(line: Line, style: str, screen: Screen) -> _Marked:
    plain = _SIGN.get(line.sign, "")
    marked = f"bold underline {plain}" if line.sign else style
    pieces = [screen.text(text, marked if mark else plain) for text, mark in line.parts]
    first = next((i for i, (_, mark) in enumerate(line.parts) if mark), 0)
    start = sum(map(len, pieces[:first]))
    return _Marked(Text().join(pieces), start, start + len(pieces[first]) if pieces else 0)


def _columns_to_skip(lines: list[_Marked], room: int) -> int:
    """Indentation goes first. More goes only if the mark would otherwise be out of sight."""
    if all(line.text.cell_len <= room for line in lines):
        return 0
    texts = [line.text.plain for line in lines]
    indent = min((len(text) - len(text.lstrip()) for text in texts if text.strip()), default=0)
    text, start, end = lines[0]
    return max(indent, start - room // 4) if text[indent:end].cell_len > room - 3 else indent


def _cropped(line: _Marked, skip: int, room: int | None) -> tuple[Text, int, int]:
    """What there is room for after `skip` characters, and the mark's start and length in cells."""
    text, start, end = line
    dots = Text.assemble(("..." if text.plain[:skip].strip() else "", "dim"))
    offset = dots.cell_len + text[skip : max(start, skip)].cell_len
    length = text[max(start, skip) : max(end, skip)].cell_len
    shown = dots + text[skip:]
    if room and shown.cell_len > room:
        shown.truncate(room - 3)
        shown.append("...", "dim")
        offset, length = min(offset, room - 1), max(min(length, room - offset), 1)
    return shown, offset, length
