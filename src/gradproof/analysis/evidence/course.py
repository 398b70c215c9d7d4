"""A guarded run's gradient and update sizes, by module."""

from __future__ import annotations

import math
from collections.abc import Iterable

from gradproof.report import Course, ModuleCourse
from gradproof.trace.records import Trace
from gradproof.trace.training import Leaf, Sizes


def course_of(trace: Trace, modules: dict[Leaf, str]) -> Course | None:
    steps = sorted(trace.course)
    members: dict[str, list[Leaf]] = {}
    for leaf, module in modules.items():
        members.setdefault(module, []).append(leaf)
    courses = []
    for module, leaves in members.items():
        points = [[trace.course[n][f] for f in leaves if f in trace.course[n]] for n in steps]
        if any(points):
            gradients = [_total(each.gradient for each in sizes) for sizes in points]
            has_ended = not any(each.is_alive for leaf in leaves for each in leaf.optimizers)
            courses.append(
                ModuleCourse(
                    module,
                    gradients,
                    list(map(_ratio, points)),
                    has_ended
                    and steps[-1] > max(n for n, p in zip(steps, points, strict=True) if p),
                )
            )
    return Course(steps, courses) if len(steps) > 1 and courses else None


def _total(norms: Iterable[float | None]) -> float | None:
    known = [norm for norm in norms if norm is not None and not norm < 0]  # else unreadable
    total = math.hypot(*known)
    return total if known and math.isfinite(total) else None


def _ratio(sizes: list[Sizes]) -> float | None:
    change, weight = _total(each.change for each in sizes), _total(each.weight for each in sizes)
    return change / weight if change is not None and weight else None
