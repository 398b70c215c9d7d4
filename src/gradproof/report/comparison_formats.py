"""A comparison in each of the command's formats."""

from __future__ import annotations

import dataclasses
import json
import math
from collections.abc import Iterator
from typing import Any

from rich.text import Text

from gradproof._version import __version__
from gradproof.report import ci, json_file, wording
from gradproof.report.comparison import Comparison, Line
from gradproof.report.model import Finding, Related, Report
from gradproof.report.paths import shorten
from gradproof.report.terminal import text
from gradproof.report.terminal.screen import PLAIN, Screen

_SCHEMA, _KIND = 1, "comparison"
_RULE = {"different": "Two programs that should train alike do not."}


def document(comparison: Comparison, format: str, root: str, screen: Screen = PLAIN) -> str:
    if format == "json":
        data = {"schema": _SCHEMA, "kind": _KIND, "version": __version__, "root": root}
        return json.dumps(json_file.finite(data | dataclasses.asdict(comparison)), indent=2) + "\n"
    if format in ("sarif", "github"):
        report, summary = _for_ci(comparison)
        if format == "sarif":
            return ci.sarif(report, root, _RULE, summary)
        return ci.github(report, root, False, summary)
    comparison = shorten(comparison, root)
    if format == "html":
        from gradproof.report.html.page import environment

        template = environment().get_template("comparison.html")
        return template.render(comparison=comparison, heat=_heat)
    return screen.paint(_lines(comparison, screen, is_full=format == "full"))


def is_comparison(data: Any) -> bool:
    return isinstance(data, dict) and data.get("kind") == _KIND


def decode(data: dict[str, Any]) -> tuple[Comparison, str]:
    """The comparison and its root."""
    if data.get("schema") != _SCHEMA:
        raise json_file.UnreadableReport("it has a schema that this release does not read")
    return json_file.decode(Comparison, data), json_file.decode(str, data.get("root", ""))


def _lines(comparison: Comparison, screen: Screen, is_full: bool) -> Iterator[Text]:
    yield from text.tracebacks(Report(script_error=comparison.script_error), screen)
    gutter = max((len(str(line.location.end_line)) for line in comparison.lines), default=1)
    for side, program in (("a", comparison.a), ("b", comparison.b)):
        lines = [line for line in comparison.lines if line.side == side]
        if lines and is_full:
            yield screen.text(f"{side.upper()}: {program}", "bold")
            for line in lines:
                style = "bold red" if line is lines[0] else "bold blue"
                yield from text.snippet(line.location, line.label, style, gutter, screen)
            yield Text()
        elif lines:
            yield from (screen.text(f"{line.location}: {_labelled(line)}") for line in lines)
    yield from verdict(comparison, screen)


def verdict(comparison: Comparison, screen: Screen) -> Iterator[Text]:
    for note in comparison.notes:
        yield from screen.wrap(screen.text("note: ", "bold yellow"), screen.text(note))
    yield from text.not_restored(Report(not_restored=comparison.not_restored), screen)
    lead = screen.text(f"{comparison.verdict}: ", text.TONES[comparison.tone])
    yield from screen.wrap(lead, screen.text(comparison.message, "bold"))
    for line in comparison.evidence:
        yield from screen.wrap(Text(" " * len(lead)), screen.text(line))


def _labelled(line: Line) -> str:
    return f"in {line.side.upper()}, {line.label}"


def _for_ci(comparison: Comparison) -> tuple[Report, ci.Summary]:
    headline = [f"{comparison.verdict}: {comparison.message}", *comparison.evidence]
    level = "note" if comparison.is_equivalent else "error"
    notes = [(level, "\n".join([*headline, comparison.script_error or ""]).rstrip())]
    notes += [("note", note) for note in comparison.notes]
    notes += [("error", f"could not put back: {file}") for file in comparison.not_restored]
    findings = []
    if comparison.lines and comparison.verdict == "different":
        first, *others = sorted(comparison.lines, key=lambda line: line.side != "b")
        related = [Related(_labelled(line), line.location) for line in others]
        message, label = comparison.message, _labelled(first)
        finding = Finding("different", "error", message, "", first.location, [], related, label)
        findings = [dataclasses.replace(finding, details=comparison.evidence)]
    incomplete = comparison.message if comparison.verdict == "inconclusive" else None
    report = Report(comparison.steps, findings=findings, incomplete=incomplete)
    return report, ci.Summary(comparison.verdict, notes)


def _heat(gap: float | None, allowed: float | None) -> tuple[bool, int, str]:
    """Whether a cell is over the limit, its shade from 0 to 100, and its title."""
    ratio = math.inf if gap is None else gap / allowed if allowed else math.inf if gap else 0
    powers = math.log10(ratio) if ratio else -math.inf
    shade = 40 + 20 * powers if ratio > 1 else 100 + 33 * powers
    title = f"gap {wording.size(gap)}, round-off up to {wording.size(allowed)}"
    return ratio > 1, round(min(max(shade, 0), 100)), title
