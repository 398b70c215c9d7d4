"""A guard's numbers and findings, in the form that trainers' loggers take."""

from __future__ import annotations

import math
from collections import defaultdict
from statistics import median

from gradproof.report import Course, ModuleCourse, Report, wording
from gradproof.report.paths import shorten

_MOST_GROUPS = 24


def scalars(report: Report) -> dict[str, float]:
    """At the latest step that was sampled. Large models are folded to their outer modules."""
    found = {"gradproof/findings": float(sum(finding.fails for finding in report.findings))}
    for name, modules in _groups(report.course).items():
        if norms := [n for module in modules if (n := module.gradient_norms[-1]) is not None]:
            found[f"gradproof/gradient_norm/{name}"] = math.hypot(*norms)
        if ratios := [r for module in modules if (r := module.update_ratios[-1]) is not None]:
            found[f"gradproof/update_ratio/{name}"] = median(ratios)
    return found


def findings_text(report: Report) -> str:
    """Loggers render it as Markdown, so it is indented to stay plain text."""
    shown = wording.listed(shorten(report), notes=False)
    lines = (f"{f.severity}[{f.rule}] at {wording.place(f.location)}: {f.message}" for f in shown)
    return "\n".join(f"    {wording.printable(line)}" for line in lines)


def _groups(course: Course | None) -> dict[str, list[ModuleCourse]]:
    groups: dict[str, list[ModuleCourse]] = {}
    for depth in range(8, 0, -1):
        groups = defaultdict(list)
        for module in course.modules if course else ():
            groups[".".join(module.module.split(".")[:depth])].append(module)
        if len(groups) <= _MOST_GROUPS:
            break
    return groups
