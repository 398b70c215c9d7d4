"""A guarded run's course: modules in a few groups, with a word for those that stand out.

The rule bad-trend reads the same words, so a table never contradicts the verdict.
"""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median

from gradproof.report import module_groups
from gradproof.report.model import Course, ModuleCourse, Report

Series = Sequence[float | None]

_SAMPLES = 3  # one odd batch is not a trend
_EXPLODING = 100  # times the module's own first gradients,
_LARGE = 10  # and times any module's, because a layer that starts at zero grows harmlessly
_VANISHING = 1e-5  # of the largest module's gradients, both its first and its last
_TRENDS = ("exploding", "vanishing", "stalled")


@dataclass(frozen=True)
class Track:
    """The course of one group of modules."""

    label: str
    modules: list[str]
    gradient_norms: Series  # of all its modules together
    update_ratios: Series  # of its median module
    trends: dict[str, str]  # each trend, and the words for it: "stalled after step 400"


def tracks(course: Course, limit: int) -> list[Track]:
    """At most `limit` groups. Modules with different trends are kept apart while there is room."""
    modules = {m.module: m for m in course.modules if _known([*m.gradient_norms, *m.update_ratios])}
    largest_first = max((_first(m.gradient_norms) for m in modules.values()), default=0)
    largest_last = max((_last(m.gradient_norms) for m in modules.values()), default=0)
    trends = {name: _trends(m, largest_first, largest_last) for name, m in modules.items()}
    return [
        _track(group.label, [modules[name] for name in group.modules], trends, course.steps)
        for group in module_groups.fold_to_fit(trends, limit, limit, lambda m: bool(trends[m]))
    ]


def sentences(course: Course) -> list[str]:
    """One line for each group that stands out."""
    return [f"{t.label}: {', '.join(t.trends.values())}" for t in tracks(course, 12) if t.trends]


def marks(report: Report) -> dict[int, str]:
    """The steps in which errors and warnings began, with the names of their rules."""
    begun = sorted({(f.step, f.rule) for f in report.findings if f.fails and f.step is not None})
    by_step = itertools.groupby(begun, lambda pair: pair[0])
    return {step: ", ".join(rule for _, rule in pairs) for step, pairs in by_step}


def span(report: Report) -> tuple[int, int]:
    """The first and the last step of a plot that holds the course and the marks."""
    steps = [*(report.course.steps if report.course else []), *marks(report)]
    return min(steps, default=1), max(steps, default=1)


def evenly(series: Series, steps: list[int], bounds: list[float]) -> Series:
    """The largest value between each two bounds, or the one before if no step falls there."""
    edges = [bisect.bisect_left(steps, bound) for bound in bounds]
    stretches = (series[max(min(a, b - 1), 0) : b] for a, b in itertools.pairwise(edges))
    return [max(_known(stretch), default=None) for stretch in stretches]


def latest(series: Series) -> float | None:
    """The newest value, which may be a few samples old when optimizers take turns."""
    return next(reversed(_known(series[-_SAMPLES:])), None)


def _track(
    label: str, modules: list[ModuleCourse], trends: dict[str, frozenset[str]], steps: list[int]
) -> Track:
    words = {}
    for trend in _TRENDS:
        if affected := [m for m in modules if trend in trends[m.module]]:
            part = f"{len(affected)} of {len(modules)} " if len(affected) < len(modules) else ""
            words[trend] = part + trend + (_since(affected, steps) if trend == "stalled" else "")
    return Track(
        label,
        [m.module for m in modules],
        module_groups.combined([m.gradient_norms for m in modules], module_groups.joint_norm),
        module_groups.combined([m.update_ratios for m in modules], median),
        words,
    )


def _trends(module: ModuleCourse, largest_first: float, largest_last: float) -> frozenset[str]:
    first, last = _first(module.gradient_norms), _last(module.gradient_norms)
    usual = min(largest_first, largest_last)  # beside a layer that explodes, any other is small
    holds = {
        "exploding": last > max(_EXPLODING * first, _LARGE * largest_first) > 0,
        "vanishing": bool(_known(module.gradient_norms)) and last < _VANISHING * usual,
        "stalled": not module.has_ended and _is_stalled(module),
    }
    return frozenset(trend for trend in _TRENDS if holds[trend])


def _is_stalled(module: ModuleCourse) -> bool:
    """Has it stood still for much longer than ever before? A GAN's halves rest in turn."""
    moves = [-1, *_moves(module)]
    longest_rest = max((b - a - 1 for a, b in itertools.pairwise(moves)), default=0)
    return len(module.gradient_norms) - moves[-1] - 1 >= _SAMPLES * (longest_rest + 1)


def _moves(module: ModuleCourse) -> list[int]:
    """The samples at which it was learning. Where no update was measured, the gradient tells."""
    series = module.update_ratios if _known(module.update_ratios) else module.gradient_norms
    return [index for index, value in enumerate(series) if value and math.isfinite(value)]


def _since(modules: list[ModuleCourse], steps: list[int]) -> str:
    moved = [steps[index] for m in modules for index in _moves(m)[-1:] if index < len(steps)]
    return f" after step {max(moved)}" if moved else " throughout"


def _known(series: Series) -> list[float]:
    return [value for value in series if value is not None and math.isfinite(value)]


def _first(series: Series) -> float:
    return median(_known(series)[:_SAMPLES] or [0.0])


def _last(series: Series) -> float:
    return median(_known(series)[-_SAMPLES:] or [0.0])
