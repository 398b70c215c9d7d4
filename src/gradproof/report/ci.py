"""SARIF 2.1.0 and GitHub workflow annotations."""

from __future__ import annotations

import hashlib
import json
import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple
from urllib.parse import quote

from gradproof._version import __version__
from gradproof.report import course, module_groups, terms, wording
from gradproof.report.excerpt import diff
from gradproof.report.model import Finding, Report
from gradproof.report.paths import pure_path, shorten
from gradproof.source.location import Location

_SARIF_SCHEMA = (
    "https://docs.oasis-open.org/sarif/sarif/v2.1.0/errata01/os/schemas/sarif-schema-2.1.0.json"
)
_ESCAPES = str.maketrans({"%": "%25", "\r": "%0D", "\n": "%0A"})
_PROPERTY_ESCAPES = _ESCAPES | str.maketrans({":": "%3A", ",": "%2C"})
_BRACES = str.maketrans({"{": "{{", "}": "}}"})
_MOST_ANNOTATIONS = 10  # of each level, in one step
_LONGEST_MESSAGE = 4000  # GitHub drops what comes after 4,096 characters

Json = dict[str, Any]


class Summary(NamedTuple):
    """What there is to say about the run as a whole."""

    verdict: str
    notifications: list[tuple[str, str]]  # each with its level


def _summary(report: Report) -> Summary:
    return Summary(report.verdict, list(_notifications(report)))


def github(report: Report, root: str, verbose: bool, summary: Summary | None = None) -> str:
    """One workflow command for each finding, and for whatever else the reader should know."""
    report = shorten(report, _checkout(root))
    # GitHub keeps the first ten of each level, so the whole run comes first.
    commands: list[tuple[str, list[str], Json]] = [
        ("notice" if level == "note" else level, text.split("\n"), {"title": "gradproof"})
        for level, text in (summary or _summary(report)).notifications
    ]
    whole = len(commands) - sum(level == "notice" for level, _, _ in commands)
    for finding in wording.listed(report, verbose):
        span = finding.location
        where: Json = {"file": span.file, "line": span.line, "endLine": span.end_line}
        if (file := _real_file(span.file)) != span.file:  # a cell's lines are not the file's
            where = {"file": file}
        elif span.line == span.end_line:  # GitHub refuses columns on a span of several lines
            where |= {"col": span.column, "endColumn": span.end_column}
        lines = [f"{span}: {finding.message}", *_explanation(finding, report)]
        lines += [f"{ln.sign} {ln.text}" for hunk in diff(finding.edits) for ln in hunk.lines]
        level: str = finding.severity if finding.fails else "notice"
        commands.insert(whole, (level, lines, {"title": f"gradproof ({finding.rule})", **where}))
        whole += 1
    return "".join(_within_limits(commands))


def sarif(
    report: Report, root: str, rule_docs: Mapping[str, str], summary: Summary | None = None
) -> str:
    report = shorten(report, _checkout(root))
    verdict, notifications = summary or _summary(report)
    rules = [
        {
            "id": name,
            "shortDescription": {"text": doc.partition("\n")[0]},
            "fullDescription": {"text": doc.partition("\n")[0]},
            "help": {"text": doc, "markdown": doc},
        }
        for name, doc in rule_docs.items()
    ]
    seen: Counter[str] = Counter()
    results = []
    for finding in wording.listed(report):
        # Line numbers and counts stay out, so that an alert survives edits elsewhere in the file.
        code = "".join(finding.location.source.split())
        identity = json.dumps([finding.rule, finding.location.file, code])
        seen[identity] += 1
        digest = hashlib.sha256(identity.encode()).hexdigest()[:32]
        results.append(_result(finding, report, f"{digest}:{seen[identity]}"))
    invocation = {
        "executionSuccessful": report.status in ("clean", "findings"),
        "toolExecutionNotifications": [
            {"level": level, "message": _message(text)} for level, text in notifications
        ],
    }
    run = {
        "tool": {"driver": {"name": "gradproof", "version": __version__, "rules": rules}},
        "columnKind": "unicodeCodePoints",
        "invocations": [invocation],
        "results": results,
        "properties": {"verdict": verdict},
    }
    log = {"$schema": _SARIF_SCHEMA, "version": "2.1.0", "runs": [run]}
    return json.dumps(log, indent=2) + "\n"


def _within_limits(commands: list[tuple[str, list[str], Json]]) -> Iterator[str]:
    """The last of a level that has too many lists the rest."""
    left = Counter(level for level, _, _ in commands)
    rest: dict[str, list[str]] = {}
    shown: Counter[str] = Counter()
    for level, lines, properties in commands:
        shown[level] += 1
        if shown[level] < _MOST_ANNOTATIONS or left[level] == _MOST_ANNOTATIONS:
            yield _command(level, lines, **properties)
        else:
            rest.setdefault(level, []).append(lines[0])
    for level, lines in rest.items():
        yield _command(level, [f"and {len(lines)} more:", *lines], title="gradproof")


def _real_file(file: str) -> str:
    return re.sub(r"(?<=\.ipynb):cell \d+$", "", file)


def _checkout(root: str) -> str:
    """GitHub counts paths from the checkout, even when a job runs in a subfolder of it."""
    workspace = os.environ.get("GITHUB_WORKSPACE")
    return workspace if workspace and pure_path(root).is_relative_to(workspace) else root


def _explanation(finding: Finding, report: Report) -> list[str]:
    lines = (finding.label, *wording.evidence(finding, report), *wording.fix_lines(finding))
    return [line for line in lines if line]


def _notifications(report: Report) -> Iterator[tuple[str, str]]:
    if report.status not in ("clean", "findings"):
        traceback = report.internal_error or report.script_error or ""
        yield "error", f"{wording.headline(report)}\n{traceback}".rstrip()
    elif report.left_out or report.incomplete or report.verdict == "check":
        yield "warning", f"{report.verdict}: {wording.headline(report)}"
    for file in report.not_restored:
        yield "error", f"could not put back: {file}"
    for text in _notes(module_groups.with_readable_names(report)):
        yield "note", text


def _notes(report: Report) -> Iterator[str]:
    for blind_spot in wording.not_seen(report):
        yield f"not seen: {blind_spot}"
    if report.restored:
        yield f"put back: {wording.restored(report)}"
    if report.terms:
        yield "\n".join(["loss terms:", *terms.sentences(report)])
    if report.course and (troubles := course.sentences(report.course)):
        yield "\n".join(["over the run:", *troubles])


def _abridged(lines: list[str]) -> str:
    """A long message loses its middle, because the fix or the exception stands at its end."""
    text = "\n".join(map(wording.printable, lines))
    if len(text) <= _LONGEST_MESSAGE:
        return text
    head = _LONGEST_MESSAGE // 3
    return f"{text[:head]}\n...\n{text[head - _LONGEST_MESSAGE :]}"


def _command(level: str, lines: list[str], **properties: object) -> str:
    pairs = ",".join(
        f"{key}={wording.printable(str(value)).translate(_PROPERTY_ESCAPES)}"
        for key, value in properties.items()
    )
    return f"::{level} {pairs}::{_abridged(lines).translate(_ESCAPES)}\n"


def _result(finding: Finding, report: Report, fingerprint: str) -> Json:
    result = {
        "ruleId": finding.rule,
        "level": finding.severity,
        "message": _message("\n".join([finding.message, *_explanation(finding, report)])),
        "locations": [_location(finding.location)],
        "relatedLocations": [
            {"id": index, "message": _message(related.label), **_location(related.location)}
            for index, related in enumerate(finding.related, 1)
        ],
        # GitHub reads only the first of these keys.
        "partialFingerprints": {
            "primaryLocationLineHash": fingerprint,
            "gradproof/v1": fingerprint,
        },
        "properties": {"parameters": finding.parameters, "step": finding.step},
    }
    replacements: dict[str, list[Json]] = {}
    for edit in finding.edits:
        replacements.setdefault(edit.location.file, []).append(
            {"deletedRegion": _region(edit.location), "insertedContent": {"text": edit.replacement}}
        )
    if changes := [
        {"artifactLocation": _artifact(file), "replacements": in_file}
        for file, in_file in replacements.items()
    ]:
        result["fixes"] = [{"description": _message(finding.fix), "artifactChanges": changes}]
    return result


def _message(text: str) -> Json:
    """Even plain SARIF text reads `[words](target)` as a link, and `{0}` as a placeholder."""
    return {"text": _abridged(text.split("\n")).replace("](", "\\](").translate(_BRACES)}


def _location(location: Location) -> Json:
    artifact = _artifact(location.file)
    return {"physicalLocation": {"artifactLocation": artifact, "region": _region(location)}}


def _artifact(file: str) -> Json:
    path = pure_path(file := _real_file(file))
    if path.is_absolute():
        return {"uri": path.as_uri()}
    return {"uri": quote(file, errors="surrogateescape"), "uriBaseId": "%SRCROOT%"}


def _region(span: Location) -> Json:
    return {
        "startLine": span.line,
        "startColumn": span.column,
        "endLine": span.end_line,
        "endColumn": span.end_column,
    }
