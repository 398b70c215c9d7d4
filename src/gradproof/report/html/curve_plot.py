"""Where the lines and labels of the plots of loss and rate go. Positions are in percent."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from gradproof.report import learning
from gradproof.report.learning import Curve, Learning

Series = Sequence[float | None]


@dataclass(frozen=True)
class Panel:
    """One quantity against the step."""

    title: str
    line: str = ""  # SVG path data; empty for a value that never changes
    ticks: Sequence[tuple[float, str]] = ()  # from the top
    steps: tuple[int, int] = (0, 0)  # the first and the last
    chance: float | None = None  # from the top


def panels(run: Learning) -> Iterator[Panel]:
    for curve in run.curves:
        whose = f" of {curve.name}" if len(run.curves) > 1 else ""
        yield _loss(f"Loss{whose}", curve)
        if any(rate is not None for rate in curve.rates):
            title = f"Learning rate{whose}: {learning.change(curve.rates)}"
            yield _panel(title, curve.steps, curve.rates)
    for trial in run.trials:
        yield _loss(f"Trial, {trial.name}", trial)


def _loss(name: str, curve: Curve) -> Panel:
    context = learning.context(curve)
    title = f"{name}: {learning.change(curve.losses)}" + (context and f" ({context})")
    return _panel(title, curve.steps, curve.losses, curve.chance)


def _panel(title: str, steps: list[int], values: Series, chance: float | None = None) -> Panel:
    if len(set(values)) < 2:
        return Panel(title)
    heights = learning.heights([*values, chance])
    *ys, chance_y = [None if height is None else round(100 - 100 * height, 1) for height in heights]
    first, last = steps[0], steps[-1]
    points = [
        None if y is None else f"{100 * (step - first) / max(last - first, 1):.2f} {y}"
        for step, y in zip(steps, ys, strict=False)
    ]
    # The line breaks at a loss that is not finite. "h0" makes a lone point show as a dot.
    stretches = (list(filter(None, run)) for _, run in itertools.groupby(points, bool))
    line = "".join(f"M{'L'.join(stretch)}h0" for stretch in stretches if stretch)
    labels = {y: learning.number(v) for y, v in zip(ys, values, strict=True) if y is not None}
    top, bottom = min(labels), max(labels)
    ticks = [(y, labels[y]) for y in ([top, bottom] if bottom - top > 15 else [top])]
    return Panel(title, line, ticks, (first, last), chance_y)
