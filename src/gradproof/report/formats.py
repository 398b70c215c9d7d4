"""A report as text, JSON, SARIF, GitHub annotations or HTML. Nothing here imports torch."""

from __future__ import annotations

from collections.abc import Mapping

from gradproof.report import ci, json_file
from gradproof.report.model import Finding, GradientPath, Report
from gradproof.report.paths import shorten
from gradproof.report.terminal.screen import PLAIN, Screen
from gradproof.report.terminal.text import (
    closing,
    concise,
    finding_lines,
    findings_lines,
    full,
    gradient_path,
)

HUMAN_FORMATS = ("full", "concise")
FORMATS = (*HUMAN_FORMATS, "json", "html", "sarif", "github")


def document(
    report: Report,
    format: str,
    root: str,
    screen: Screen = PLAIN,
    *,
    verbose: bool = False,
    rules: Mapping[str, str] | None = None,
) -> str:
    """The whole output of the command, with paths relative to the folder `root`.

    `rules` holds the documentation of each rule, which SARIF includes.
    """
    match format:
        case "full" | "concise":
            layout = full if format == "full" else concise
            lines = layout(shorten(report, root), screen, verbose, "use --verbose")
            return screen.paint(lines)
        case "json":
            return json_file.dumps(report, root)
        case "sarif":
            return ci.sarif(report, root, rules or {})
        case "github":
            return ci.github(report, root, verbose)
        case "html":
            from gradproof.report.html import page

            return page.page(shorten(report, root))
    raise ValueError(f"format: expected one of {', '.join(FORMATS)}, got {format!r}")


def text(report: Report, screen: Screen = PLAIN, *, verbose: bool = False) -> str:
    """The full format, as the library prints it."""
    return screen.paint(full(shorten(report), screen, verbose, "see report.findings")).rstrip("\n")


def closing_text(report: Report, screen: Screen) -> str:
    """The full format without its errors and warnings, which a guard has shown as they came."""
    if report.status != "findings":
        return text(report, screen)
    report = shorten(report)
    notes = [finding for finding in report.findings if finding.needs_check]
    lines = [*findings_lines(notes, report, screen, False)]
    lines += closing(report, screen, False, "see report.findings")
    return screen.paint(lines).rstrip("\n")


def finding_text(finding: Finding, report: Report, screen: Screen, root: str) -> str:
    """One finding of the report, as the full format shows it."""
    return screen.paint(finding_lines(shorten(finding, root), report, screen, False))


def path_text(path: GradientPath, screen: Screen = PLAIN, root: str | None = None) -> str:
    """The lines between a parameter and the loss."""
    return screen.paint(gradient_path(shorten(path, root), screen)).rstrip("\n")


def html_fragment(report: Report) -> str:
    """The report as one element with its own styles, for a notebook."""
    from gradproof.report.html import page

    return page.fragment(shorten(report))
