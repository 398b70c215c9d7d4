"""The terminal's lines on the loss and the learning rate."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from rich.text import Text

from gradproof.report import learning
from gradproof.report.learning import Learning
from gradproof.report.terminal.screen import Screen

_BARS = "▁▂▃▄▅▆▇"
_ASCII_BARS = "_.-=+*#"
_COLUMNS = 16


def curve_lines(run: Learning | None, screen: Screen) -> Iterator[Text]:
    if run is None:
        return
    for curve in run.curves:
        whose = f" of {curve.name}" if len(run.curves) > 1 else ""
        yield from _row(f"loss{whose}", curve.losses, learning.context(curve), screen)
        if any(rate is not None for rate in curve.rates):
            yield from _row(f"rate{whose}", curve.rates, "", screen)
    for trial in run.trials:
        yield from _row("trial", trial.losses, trial.name, screen)
    if run.remark:
        yield from screen.wrap(Text(), screen.text(run.remark, "dim"))


def _row(title: str, values: Sequence[float | None], remark: str, screen: Screen) -> list[Text]:
    bars = Text(f"{_bars(values, screen)} " if len(set(values)) > 1 else "", "blue")
    words = screen.text(learning.change(values)) + screen.text(remark and f" ({remark})", "dim")
    return screen.wrap(Text(), screen.text(f"{title} ", "bold") + bars + words, Text("  "))


def _bars(values: Sequence[float | None], screen: Screen) -> str:
    bars = _BARS if screen.safe(_BARS) == _BARS else _ASCII_BARS
    heights, columns = learning.heights(values), min(len(values), _COLUMNS)
    drawn = ""
    for column in range(columns):
        part = heights[column * len(heights) // columns : (column + 1) * len(heights) // columns]
        known = [height for height in part if height is not None]
        drawn += bars[round(sum(known) / len(known) * (len(bars) - 1))] if known else " "
    return drawn
