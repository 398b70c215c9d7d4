"""The HTML report: one file, with no script, that fetches nothing."""

from __future__ import annotations

import functools
import itertools
import keyword
import re

import jinja2
from markupsafe import Markup

from gradproof._version import __version__
from gradproof.report import course, module_groups, terms, wording
from gradproof.report.coverage import coverage
from gradproof.report.excerpt import Line, diff, excerpt, indent
from gradproof.report.html.course_plot import plot
from gradproof.report.html.curve_plot import panels
from gradproof.report.html.flow_graph import flow_graph
from gradproof.report.html.graph_layout import draw
from gradproof.report.model import Report
from gradproof.report.scale import Scale

_ROWS = 40
_TERM_GROUPS = 8
_STEP_COLUMNS = 30
_SYNTAX = re.compile(
    r"""(?P<comment>\#.*)|(?P<string>"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*')"""
    rf"|(?P<number>\b\d[\w.]*)|(?P<keyword>\b(?:{'|'.join(keyword.kwlist)})\b)"
)


def page(report: Report) -> str:
    return _render("page.html", report)


def fragment(report: Report) -> str:
    return _render("report.html", report)


def _render(template: str, report: Report) -> str:
    report, wrapper = _unwrapped(module_groups.with_readable_names(report))
    rows = module_groups.rows(report.parameters, _ROWS)
    norms = [row.norms(_STEP_COLUMNS) for row in rows]
    columns = max(map(len, norms), default=0)
    return (
        environment()
        .get_template(template)
        .render(
            report=report,
            wrapper=wrapper,
            drawing=draw(flow_graph(report)) if report.flow else None,
            rows=[(r, n + [None] * (columns - len(n))) for r, n in zip(rows, norms, strict=True)],
            reaches=terms.matrix(report, _TERM_GROUPS) if report.terms else [],
            plot=plot(report),
            scale=Scale.over(norms),
            steps=max((len(p.gradient_norms) for p in report.parameters), default=0),
        )
    )


def _unwrapped(report: Report) -> tuple[Report, str]:
    """Take off what wrappers put before every module's name, such as `base_model.model`."""
    owners = [parameter.module.rpartition(".")[0] for parameter in report.parameters]
    shared = module_groups.parent(owners)
    if len(shared) < 2:
        return report, ""
    wrapper = ".".join(shared)
    return module_groups.renamed(report, lambda name: name.removeprefix(f"{wrapper}.")), wrapper


@functools.cache
def environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("gradproof.report.html"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        finalize=_visible,
    )
    environment.globals.update(
        version=__version__,
        wording=wording,
        coverage=coverage,
        terms=terms,
        curve_panels=panels,
        latest=course.latest,
        excerpt=excerpt,
        diff=diff,
        indent=indent,
        tokens=_tokens,
    )
    return environment


def _visible(value: object) -> object:
    """Autoescaping deals with markup. This deals with characters that would not show."""
    if isinstance(value, str) and not isinstance(value, Markup):
        return "\n".join(map(wording.printable, value.split("\n")))
    return value


def _tokens(line: Line, skip: int) -> list[tuple[bool, list[tuple[str, str]]]]:
    """Each part of the line: whether it is marked, and its pieces with their syntax classes."""
    classes = [""] * len(line.text)
    for match in _SYNTAX.finditer(line.text):
        classes[match.start() : match.end()] = [match.lastgroup or ""] * len(match[0])
    remaining = iter(classes[skip:])
    parts = []
    for text, marked in line.parts:
        text, skip = text[skip:], max(skip - len(text), 0)
        runs = itertools.groupby(zip(text, remaining, strict=False), key=lambda pair: pair[1])
        if text:
            parts.append((marked, [("".join(c for c, _ in run), kind) for kind, run in runs]))
    return parts
