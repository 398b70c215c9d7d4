"""Where the lines and labels of a guarded run's plots go. Positions are in percent."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass

from gradproof.report import course
from gradproof.report.model import Report
from gradproof.report.scale import Scale

_LINES = 8  # more can't be told apart by colour
_DECADES = 16
_TICKS = 5
_FLOOR = 92  # the foot of the scale; the strip below it is for zero


@dataclass(frozen=True)
class Panel:
    """One quantity against the step, on a logarithmic scale."""

    title: str
    ticks: list[tuple[float, str]]  # from the top
    lines: list[str]  # SVG path data, one for each track


@dataclass(frozen=True)
class Plot:
    """Panels above one another, which share their steps."""

    tracks: list[course.Track]
    panels: list[Panel]
    ticks: list[tuple[float, int]]  # from the left
    marks: list[tuple[float, int, str]]  # each step in which findings began, and their rules


def plot(report: Report) -> Plot | None:
    tracks = course.tracks(report.course, _LINES) if report.course else []
    if not (report.course and tracks):
        return None
    first, last = course.span(report)

    def x(step: int) -> float:
        return round(100 * (step - first) / max(last - first, 1), 2)

    return Plot(
        tracks,
        _panels(tracks, [x(step) for step in report.course.steps]),
        [(x(step), step) for step in _round_steps(first, last)],
        [(x(step), step, rules) for step, rules in course.marks(report).items()],
    )


def _panels(tracks: list[course.Track], xs: list[float]) -> list[Panel]:
    """A panel for each quantity that was measured."""
    panels = [
        _panel("Gradient size (L2 norm)", xs, [track.gradient_norms for track in tracks]),
        _panel("Update over weight", xs, [track.update_ratios for track in tracks]),
    ]
    return [panel for panel in panels if any(panel.lines)]


def _panel(title: str, xs: list[float], rows: list[course.Series]) -> Panel:
    scale = Scale.over(rows, _DECADES) or Scale(-2, 0)
    decades = scale.high - scale.low
    ticks = [
        (round(_FLOOR * below / decades, 2), f"1e{scale.high - below}")
        for below in range(0, decades + 1, math.ceil(decades / _TICKS))
    ]
    return Panel(title, [*ticks, (100, "0")], [_line(xs, row, scale) for row in rows])


def _line(xs: list[float], sizes: course.Series, scale: Scale) -> str:
    """The line breaks where nothing was measured. "h0" makes a lone point show as a dot."""
    points = [
        None if size is None else f"{x} {_FLOOR * (1 - scale.fraction(size)) if size else 100:.1f}"
        for x, size in zip(xs, sizes, strict=False)
    ]
    stretches = (list(filter(None, run)) for _, run in itertools.groupby(points, bool))
    return "".join(f"M{'L'.join(stretch)}h0" for stretch in stretches if stretch)


def _round_steps(first: int, last: int) -> range:
    """A few multiples of 1, 2 or 5 times a power of ten."""
    gaps = (factor * 10**power for power in itertools.count() for factor in (1, 2, 5))
    gap = next(gap for gap in gaps if gap * _TICKS >= last - first)
    return range(first + -first % gap, last + 1, gap)
