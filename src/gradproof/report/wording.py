"""The sentences that every format shares."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from gradproof.report.coverage import coverage
from gradproof.report.model import Finding, Report
from gradproof.report.paths import common_folder
from gradproof.source.location import Location

# Control characters, line separators, text-direction overrides and lone surrogates.
_UNPRINTABLE = re.compile(
    "[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufeff\ufffe\uffff]"
)
_INSTALL_FOLDER = re.compile(r".*[/\\](?:site|dist)-packages[/\\]")
_LEFT_OUT_IN_HEADLINE = 2

UNSAFE_EDIT = "this edit overrules a stated intent, so --fix applies it only with --unsafe-fixes"


def printable(text: str) -> str:
    """One line that shows as itself: what a terminal would obey is spelled out instead."""
    spaced = text.replace("\t", "    ")
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], spaced)


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def some(names: Sequence[str], limit: int | None) -> str:
    """The names, cut off after about `limit`."""
    if limit is None or len(names) <= limit + 1:
        return ", ".join(names)
    return f"{', '.join(names[:limit])} and {len(names) - limit:,} more"


def place(location: Location) -> str:
    """An installed file goes by its path within its library."""
    return f"{_INSTALL_FOLDER.sub('', location.file)}:{location.line}"


def size(norm: float | None) -> str:
    return "0" if norm == 0 else figure(norm, ".1e")


def figure(number: float | None, style: str) -> str:
    return format(number, style) if number is not None and math.isfinite(number) else "-"


def without_traceback(report: Report) -> Report:
    """For hosts that show the traceback themselves. The last line keeps the status honest."""
    last_line = report.script_error and report.script_error.rstrip().rpartition("\n")[2]
    return replace(report, script_error=last_line)


def listed(report: Report, notes: bool = True) -> list[Finding]:
    """The findings to show, gravest first."""
    findings = [finding for finding in report.findings if notes or finding.is_shown]
    return sorted(findings, key=lambda finding: finding.sort_key)


def fix_lines(finding: Finding) -> list[str]:
    """The advice, and a word on an edit that `--fix` leaves alone."""
    lines = [f"fix: {finding.fix}"] if finding.fix else []
    return [*lines, UNSAFE_EDIT] if finding.fix_is_unsafe else lines


def harm(finding: Finding, report: Report) -> str:
    """The word that introduces a finding's parameters."""
    starved = {parameter.name for parameter in report.parameters if parameter.state == "starved"}
    return "no gradient" if starved.issuperset(finding.parameters) else "affects"


def ranks(finding: Finding) -> str:
    noun = "rank" if len(finding.ranks) == 1 else "ranks"
    return f"only on {noun} {some([str(rank) for rank in finding.ranks], 8)}"


def onset(finding: Finding) -> str:
    """When the damage began. Empty for the first step, which is what a reader assumes."""
    return f"began in step {finding.step}" if (finding.step or 0) > 1 else ""


def evidence(finding: Finding, report: Report, limit: int | None = 6) -> list[str]:
    """What stands between a finding's source and its fix."""
    lines = [f"{related.label} at {place(related.location)}" for related in finding.related]
    lines += filter(None, [onset(finding), *finding.details])
    if finding.parameters:
        lines.append(f"{harm(finding, report)}: {some(finding.parameters, limit)}")
    if finding.ranks:
        lines.append(ranks(finding))
    return list(dict.fromkeys(lines))


def headline(report: Report) -> str:
    """The verdict, with what it does not cover."""
    clauses = report.left_out[:_LEFT_OUT_IN_HEADLINE]
    if more := len(report.left_out) - len(clauses):
        clauses.append(f"{more:,} more left out")
    if report.incomplete and report.status != "incomplete":
        clauses.insert(0, report.incomplete)
    link = ", but " if report.verdict == "ok" else ", and "
    return _verdict(report) + (link + "; and ".join(clauses) if clauses else "")


def tone(report: Report) -> str:
    """The colour of the verdict: that of "ok", of a "warning" or of an "error"."""
    if report.status == "findings":
        return listed(report)[0].severity
    if report.status in ("script-failed", "internal-error"):
        return "error"
    return "ok" if report.verdict == "ok" else "warning"


def not_seen(report: Report) -> list[str]:
    """What the verdict does not cover, apart from what the headline has said."""
    return [*report.left_out[_LEFT_OUT_IN_HEADLINE:], *report.unobserved]


def _verdict(report: Report) -> str:
    match report.status:
        case "internal-error":
            return "gradproof failed and stopped watching, so there is no verdict"
        case "script-failed":
            return "the script failed, and no gradient fault explains why"
        case "incomplete":
            return f"no verdict, because {report.incomplete}"
        case "nothing-watched":
            return "nothing was checked: there was no backward pass and no optimizer step"
        case "findings":
            found = Counter(finding.severity for finding in report.findings if finding.fails)
            return "found " + " and ".join(count(n, kind) for kind, n in sorted(found.items()))
    return _check_verdict(report) if report.verdict == "check" else _clean_verdict(report)


def _check_verdict(report: Report) -> str:
    first, *others = [finding for finding in report.findings if finding.needs_check]
    if others:
        return f"{first.message}, and {count(len(others), 'more note')} to check; it may be meant"
    return f"{first.message}; it may be meant"


def _clean_verdict(report: Report) -> str:
    """It claims that the gradient flows only where that was seen."""
    seen = coverage(report.parameters)
    reached = len(seen.reached)
    if not reached:
        return "no findings"
    if seen.missed:
        return f"no findings; the gradient flows to {reached:,} of {seen.expected:,} parameters"
    noun = "parameter"
    if reached < len(report.parameters):
        noun = "trained parameter" if seen.idle_models else "trainable parameter"
    whom = f"the one {noun}" if reached == 1 else f"all {count(reached, noun)}"
    return f"the gradient flows to {whom}"


def facts(report: Report) -> list[str]:
    """What the verdict rests on."""
    facts = []
    if report.steps:
        facts.append(f"{count(report.steps, 'step')} watched")
    elif calls := report.backward_calls:
        facts.append(f"{calls:,} backward pass{'' if calls == 1 else 'es'} watched")
    if report.replicated:
        facts.append(f"{count(report.replicated, 'parameter')} equal across ranks")
    if report.deliberate_stops:
        facts.append(f"{count(report.deliberate_stops, 'stop-gradient')} judged deliberate")
    return facts + (report.dependence.shown if report.dependence else [])


def unreached(report: Report) -> list[str]:
    """The parameters that a clean verdict passes over, which no finding names."""
    if report.status != "clean":
        return []
    seen = coverage(report.parameters)
    names = {
        "no finite, nonzero gradient seen": [parameter.name for parameter in seen.missed],
        "not training": seen.idle_models,
    }
    return [f"{label}: {some(these, 3)}" for label, these in names.items() if these]


def restored(report: Report, limit: int | None = 4) -> str:
    """The files that were put back, and where the short run's versions are."""
    files = some([file.path for file in report.restored], limit)
    kept = [file.kept_at for file in report.restored if file.kept_at]
    if len(kept) == 1:
        return f"{files}; the short run's version is {kept[0]}"
    if kept:
        return (
            f"{files}; the short run's versions are in {common_folder(kept) or some(kept, limit)}"
        )
    return files
