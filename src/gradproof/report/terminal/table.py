"""The terminal's tables of modules: what a clean run proved, and how a guarded run went."""

from __future__ import annotations

from collections.abc import Iterator

from rich.text import Text

from gradproof.report import course, module_groups, wording
from gradproof.report.model import Parameter, Report
from gradproof.report.scale import Scale
from gradproof.report.terminal.screen import Screen

_BARS = "▁▂▃▄▅▆▇"  # a full block would run into the row above
_ASCII_BARS = "_.-=+*#"
_TREND_COLUMNS = 12
_COURSE_COLUMNS = 16
_STYLES = {
    "updated": "green",
    "reached": "cyan",
    "starved": "red",
    "frozen": "dim",
    "idle": "yellow",
    "exploding": "bold red",
    "vanishing": "bold yellow",
    "stalled": "bold magenta",
}
_FIGURES = ("with gradient", "gradient", "update/weight")  # these are set to the right
_GAP = "  "
_SHORTEST_NAME = 10

Columns = dict[str, list[Text]]  # the cells under each title


def parameter_table(parameters: list[Parameter], screen: Screen, limit: int) -> Iterator[Text]:
    rows = module_groups.rows(parameters, limit)
    columns = {
        "module": [screen.text(row.label) for row in rows],
        "with gradient": [Text(f"{row.reached}/{len(row.parameters)}") for row in rows],
        "gradient": [Text(wording.size(row.last_norm)) for row in rows],
        "by step": [screen.text(_trend(row.norms(_TREND_COLUMNS)), "blue") for row in rows],
        "state": [_states(row.states, screen) for row in rows],
    }
    has_trend = any(len(cell.plain.strip()) > 1 for cell in columns["by step"])
    if _excess(columns, screen) > 0 or not has_trend or screen.safe(_BARS) != _BARS:
        del columns["by step"]
    return _laid_out(columns, screen, spare=("gradient", "with gradient"))


def course_table(report: Report, screen: Screen, limit: int) -> Iterator[Text]:
    """Each group's last sizes, and bars for the run, with a caret under each finding's step."""
    tracks = course.tracks(report.course, limit) if report.course else []
    if not (report.course and tracks):
        return
    (first, last), marks = course.span(report), course.marks(report)
    width = min(_COURSE_COLUMNS, last - first + 1)
    bounds = [first + (last + 1 - first) * column / width for column in range(width + 1)]
    columns = _course_columns(tracks, report.course.steps, bounds, screen)
    if marks:
        _add_carets(
            columns, {(step - first) * width // (last + 1 - first) for step in marks}, width
        )
    title = f"the run from step {first} to {last}"
    yield from screen.wrap(Text(), Text(title, "bold") + Text(" (bars on a log scale)", "dim"))
    yield from _laid_out(columns, screen, ("by step ", "update/weight", "by step", "gradient"))
    if marks:
        begun = wording.some([f"{rules} in step {step}" for step, rules in marks.items()], 4)
        yield from screen.wrap(Text("^ ", "bold red"), screen.text(begun))


def _course_columns(
    tracks: list[course.Track], steps: list[int], bounds: list[float], screen: Screen
) -> Columns:
    """Each bar stands for the steps between two of `bounds`."""

    def bars(series: course.Series) -> Text:
        return Text(_logarithmic(course.evenly(series, steps, bounds), screen), "blue")

    return {
        "module": [screen.text(track.label) for track in tracks],
        "gradient": [Text(wording.size(course.latest(t.gradient_norms))) for t in tracks],
        "by step": [bars(track.gradient_norms) for track in tracks],
        "update/weight": [Text(wording.size(course.latest(t.update_ratios))) for t in tracks],
        "by step ": [bars(track.update_ratios) for track in tracks],
        "": [_states(list(track.trends.items()), screen) for track in tracks],
    }


def _add_carets(columns: Columns, marked: set[int], width: int) -> None:
    """A last row, which points at the marked bars."""
    carets = Text("".join("^" if bar in marked else " " for bar in range(width)), "bold red")
    for title, cells in columns.items():
        cells.append(carets if title.startswith("by step") else Text())


def _states(states: list[tuple[str, str]], screen: Screen) -> Text:
    return Text(", ").join(screen.text(words, _STYLES[state]) for state, words in states)


def _laid_out(columns: Columns, screen: Screen, spare: tuple[str, ...]) -> Iterator[Text]:
    """On a narrow screen the names are shortened, and then the `spare` columns go, in order."""
    for title in spare:
        if _excess(columns, screen) > max(_widths(columns)["module"] - _SHORTEST_NAME, 0):
            del columns[title]
    widths = _widths(columns)
    if (excess := _excess(columns, screen)) > 0:
        widths["module"] = max(widths["module"] - excess, _SHORTEST_NAME)
    titles = [screen.text(title, "dim") for title in columns]
    for *cells, last in [titles, *zip(*columns.values(), strict=True)]:
        fitted = (_fit(c, widths[t], t in _FIGURES) for t, c in zip(columns, cells, strict=False))
        yield from screen.wrap(Text(_GAP).join([*fitted, Text()]), last)


def _widths(columns: Columns) -> dict[str, int]:
    return {
        title: max(len(title), *(cell.cell_len for cell in cells))
        for title, cells in columns.items()
    }


def _excess(columns: Columns, screen: Screen) -> int:
    """By how much the table is wider than the screen."""
    width = sum(_widths(columns).values()) + len(_GAP) * (len(columns) - 1)
    return width - (screen.width or width)


def _fit(cell: Text, width: int, right: bool) -> Text:
    if cell.cell_len > width:  # the end of a dotted name says the most
        while cell.cell_len > width - 3:
            cell = cell[1:]
        cell = Text("...") + cell
    padding = Text(" " * (width - cell.cell_len))
    return padding + cell if right else cell + padding


def _trend(norms: list[float | None]) -> str:
    """Bars from zero to the row's largest gradient."""
    top = max(filter(None, norms), default=1.0)
    return "".join(_bar(norm / top, _BARS) if norm else " " for norm in norms)


def _logarithmic(sizes: course.Series, screen: Screen) -> str:
    bars = _BARS if screen.safe(_BARS) == _BARS else _ASCII_BARS
    scale = Scale.over([sizes])
    return "".join(_bar(scale.fraction(size), bars) if size and scale else " " for size in sizes)


def _bar(fraction: float, bars: str) -> str:
    return bars[round(min(1, fraction) * (len(bars) - 1))]
