"""A guarded run's gradient and update sizes, by module."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import replace

from gradproof.analysis.facts import Analysis
from gradproof.checks.trends.records import Samples, Sizes
from gradproof.report import Course, ModuleCourse, Report
from gradproof.trace.training import Leaf


def add_to(report: Report, analysis: Analysis) -> Report:
    return replace(report, course=course_of(analysis))


def members_of(analysis: Analysis) -> dict[str, list[Leaf]]:
    """The leaves that were sampled, by module."""
    sampled = {leaf for point in analysis.trace.run_records[Samples].values() for leaf in point}
    members: dict[str, list[Leaf]] = {}
    for leaf in filter(sampled.__contains__, analysis.name_of):
        members.setdefault(analysis.module_of(leaf), []).append(leaf)
    return members


def course_of(analysis: Analysis) -> Course | None:
    samples = analysis.trace.run_records[Samples]
    steps = sorted(samples)
    courses = []
    for module, leaves in members_of(analysis).items():
        points = [[samples[n][f] for f in leaves if f in samples[n]] for n in steps]
        gradients = [_total(each.gradient for each in sizes) for sizes in points]
        is_alive = any(each.is_alive for leaf in leaves for each in leaf.optimizers)
        has_ended = not (is_alive or points[-1])
        courses.append(ModuleCourse(module, gradients, list(map(_ratio, points)), has_ended))
    return Course(steps, courses) if len(steps) > 1 and courses else None


def _total(norms: Iterable[float | None]) -> float | None:
    known = [norm for norm in norms if norm is not None and not norm < 0]  # else unreadable
    total = math.hypot(*known)
    return total if known and math.isfinite(total) else None


def _ratio(sizes: list[Sizes]) -> float | None:
    change, weight = _total(each.change for each in sizes), _total(each.weight for each in sizes)
    return change / weight if change is not None and weight else None
