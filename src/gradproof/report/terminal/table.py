"""The terminal's table of modules: what a clean run proved."""

from __future__ import annotations

import math
from collections.abc import Iterator

from rich.text import Text

from gradproof.report import module_groups, wording
from gradproof.report.model import Parameter
from gradproof.report.terminal.screen import Screen

_BARS = "▁▂▃▄▅▆▇"  # a full block would run into the row above
_TREND_COLUMNS = 12
_STATE = {
    "updated": "green",
    "reached": "cyan",
    "starved": "red",
    "frozen": "dim",
    "idle": "yellow",
}
_GAP = "  "
_SHORTEST_NAME = 10


def table(parameters: list[Parameter], screen: Screen, limit: int) -> Iterator[Text]:
    rows = module_groups.rows(parameters, limit)
    columns = {
        "module": [screen.text(row.label) for row in rows],
        "reached": [Text(f"{row.reached}/{len(row.parameters)}") for row in rows],
        "gradient": [Text(wording.size(row.last_norm)) for row in rows],
        "by step": [screen.text(_trend(row.norms(_TREND_COLUMNS)), "blue") for row in rows],
        "state": [
            Text(", ").join(screen.text(words, _STATE[state]) for state, words in row.states)
            for row in rows
        ],
    }
    widths = {
        title: max(len(title), *(cell.cell_len for cell in cells))
        for title, cells in columns.items()
    }

    def excess() -> int:
        return sum(widths.values()) + len(_GAP) * (len(widths) - 1) - (screen.width or 10**6)

    has_trend = any(len(cell.plain.strip()) > 1 for cell in columns["by step"])
    if excess() > 0 or not has_trend or screen.safe(_BARS) != _BARS:
        del widths["by step"]
    for title in ("gradient", "reached"):
        if excess() > max(widths["module"] - _SHORTEST_NAME, 0):
            del widths[title]
    if excess() > 0:
        widths["module"] = max(widths["module"] - excess(), _SHORTEST_NAME)

    def line(cells: dict[str, Text]) -> Text:
        return Text(_GAP).join(
            _fit(cells[title], width, title in ("reached", "gradient"))
            for title, width in widths.items()
        )

    yield line({title: screen.text(title, "dim") for title in widths})
    for index in range(len(rows)):
        yield line({title: cells[index] for title, cells in columns.items()})


def _fit(cell: Text, width: int, right: bool) -> Text:
    if cell.cell_len > width:  # the end of a dotted name says the most
        while cell.cell_len > width - 3:
            cell = cell[1:]
        cell = Text("...") + cell
    padding = Text(" " * (width - cell.cell_len))
    return padding + cell if right else cell + padding


def _trend(norms: list[float | None]) -> str:
    """Bars from zero to the row's largest gradient."""
    top = max((norm for norm in norms if norm and math.isfinite(norm)), default=0.0)
    steps = len(_BARS) - 1
    return "".join(_BARS[round(min(n / top, 1) * steps)] if n and top else " " for n in norms)
