"""Showing a result, as plain text or as HTML for a notebook."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field

import jinja2
import torch
from torch import Tensor

from gradproof.report import Related
from gradproof.report.excerpt import excerpt
from gradproof.report.paths import shorten
from gradproof.report.wording import place, printable

_TEXT_CELLS = (24, 36)
_HTML_CELLS = (48, 64)
_MOST_STOPS = 8


@dataclass(frozen=True)
class Grid:
    """A matrix of heats from 0 to 1."""

    title: str
    heat: Tensor
    legend: str
    in_text: bool = True

    @classmethod
    def of_map(cls, title: str, found: Tensor) -> Grid:
        return cls(title, found.float(), "depends")

    @classmethod
    def of_gap(cls, name: str, gap: Tensor, *, in_text: bool) -> Grid:
        plane = torch.atleast_2d(gap.squeeze())
        title = f"{name} {tuple(gap.shape)}" + ", largest gap over the leading axes" * (
            plane.ndim > 2
        )
        plane = plane.reshape(-1, *plane.shape[-2:]).amax(0)
        largest = float(plane.nan_to_num(posinf=0).max()) or 1.0
        heat = (0.2 + 0.8 * (plane / largest).clamp(max=1)) * (plane > 0)
        return cls(title, heat, "differs", in_text)

    def cells(self, most: tuple[int, int]) -> tuple[list[list[float]], tuple[int, int]]:
        """The hottest value in each cell, and how many rows and columns a cell covers."""
        tall, wide = (max(1, math.ceil(n / m)) for n, m in zip(self.heat.shape, most, strict=True))
        if not self.heat.numel():
            return [[]], (1, 1)
        pooled = torch.nn.functional.max_pool2d(self.heat[None], (tall, wide), ceil_mode=True)
        return pooled[0].tolist(), (tall, wide)

    def text(self) -> Iterator[str]:
        cells, (tall, wide) = self.cells(_TEXT_CELLS)
        scale = f", {tall}x{wide} elements a cell" if tall * wide > 1 else ""
        yield f"{self.title} (# {self.legend}{scale})"
        margin = len(str((len(cells) - 1) * tall))
        every = 1 if len(cells[0]) * wide <= 10 else 5
        ticks = "".join(f"{n * wide:<{2 * every}}" for n in range(0, len(cells[0]), every))
        yield f"  {'':{margin}} {ticks}".rstrip()
        for number, row in enumerate(cells):
            label = number * tall if len(cells) > 1 else ""
            yield f"  {label:>{margin}} {' '.join('#' if heat else '.' for heat in row)}"


@dataclass(frozen=True)
class Page:
    """What there is to show, whatever the medium."""

    verdict: str
    tone: str
    reason: str
    table: list[list[str]]
    facts: list[str]
    lines: list[Related]
    grids: list[Grid] = field(default_factory=list)
    stops: list[Related] = field(default_factory=list)

    def text(self) -> str:
        body: list[str] = []
        for line in shorten(self.lines):
            body += _quoted(line)
        widths = [max(map(len, column)) for column in zip(*self.table, strict=True)]
        for row in self.table:
            body.append("   ".join(map(str.ljust, row, widths)).rstrip())
        body += [f"= {fact}" for fact in [*self.facts, *self._held()]]
        for grid in self.grids:
            body += grid.text() if grid.in_text else []
        lines = [f"{self.verdict}: {self.reason}", *(f"  {line}" for line in body)]
        return "\n".join(map(printable, lines))

    def html(self) -> str:
        return _template().render(
            page=self,
            facts=[*self.facts, *self._held()],
            lines=[
                (line, place(line.location), excerpt(line.location)) for line in shorten(self.lines)
            ],
            grids=[(grid, *grid.cells(_HTML_CELLS)) for grid in self.grids],
        )

    def _held(self) -> list[str]:
        said = []
        for stop in shorten(self.stops[:_MOST_STOPS]):
            code = stop.location.source.strip().partition("\n")[0]
            where = f"{stop.label} at {place(stop.location)}"
            said.append(f"held constant: {where}: {code}".removesuffix(": "))
        if len(self.stops) > _MOST_STOPS:
            said.append(
                f"held constant: {len(self.stops) - _MOST_STOPS} more lines, listed in .stops"
            )
        return said


def _quoted(related: Related) -> Iterator[str]:
    yield f"--> {related.location}: {related.label}"
    lines = excerpt(related.location)
    margin = len(str(related.location.end_line))
    for line in lines:
        yield f"{line.number or '':>{margin}} | {line.text if line.number else '...'}"
    if len(lines) == 1:
        before, marked = (printable(text) for text, _ in lines[0].parts[:2])
        yield f"{'':{margin}} | {' ' * len(before)}{'^' * len(marked)}"


@functools.cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("gradproof.numeric", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: printable(value) if isinstance(value, str) else value,
    )
    return environment.get_template("result.html")
