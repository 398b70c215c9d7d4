"""What the numeric checks return."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor

from gradproof.numeric.display import Grid, Page
from gradproof.report import Related, wording

_TONES = {"different": "bad", "unstable": "bad", "wrong": "bad", "inconclusive": "unsure"}
_MOST_SHOWN = 3


class _Shown:
    """A result that prints itself, and displays itself in a notebook."""

    def _page(self) -> Page:
        raise NotImplementedError

    def __repr__(self) -> str:
        return self._page().text()

    def _repr_html_(self) -> str:
        return self._page().html()


@dataclass(frozen=True)
class Difference:
    """An output or gradient that really differs. The numbers are float64's, if there are any."""

    name: str
    index: tuple[int, ...]  # of the worst element
    f: float
    g: float
    share: float  # of the elements that differ
    pattern: str | None
    gap: Tensor = field(repr=False)

    def __str__(self) -> str:
        digits = next(
            (n for n in range(6, 17) if f"{self.f:.{n - 1}g}" != f"{self.g:.{n - 1}g}"), 17
        )
        values = f"f gives {self.f + 0:.{digits}g}, g gives {self.g + 0:.{digits}g}"
        total = self.gap.numel()
        if total == 1:
            return f"{self.name}: {values}"
        return (
            f"{self.name}: {round(self.share * total):,} of {total:,} elements differ "
            f"({100 * self.share:.3g}%); worst at {list(self.index)}: {values}"
        )


@dataclass(repr=False, eq=False)
class Comparison(_Shown):
    """The result of `compare`. It is true if the verdict is `identical` or `round-off`."""

    verdict: Literal["identical", "round-off", "unstable", "different", "inconclusive"]
    reason: str
    notes: list[str] = field(default_factory=list)
    lines: list[Related] = field(default_factory=list)
    module: str | None = None  # in which the values first differ, as "3.1 (GELU)"
    gaps: dict[str, float] = field(default_factory=dict)  # the largest in any output, by precision
    gradient_gaps: dict[str, float] = field(default_factory=dict)
    errors: dict[str, float] = field(default_factory=dict)  # of "f" and "g", against float64
    more_accurate: str | None = None
    differences: list[Difference] = field(default_factory=list)
    resolution: float | None = None  # if `round-off` with no float64: the least gap that would show

    def __bool__(self) -> bool:
        return self.verdict in ("identical", "round-off")

    def _page(self) -> Page:
        columns = {"outputs": self.gaps, "gradients": self.gradient_gaps}
        columns = {title: gaps for title, gaps in columns.items() if gaps}
        rows = [[name, *(_size(gaps[name]) for gaps in columns.values())] for name in self.gaps]
        drawn = [d for d in self.differences[:1] if d.gap.numel() > 1]
        return Page(
            self.verdict,
            _TONES.get(self.verdict, "good"),
            self.reason,
            [["largest gap", *columns], *rows] if rows else [],
            [*self._facts(), *self._accuracy(), *self.notes],
            self.lines,
            [Grid.of_gap(d.name, d.gap, in_text=d.share < 1) for d in drawn],
        )

    def _facts(self) -> Iterator[str]:
        for difference in self.differences[:_MOST_SHOWN]:
            yield str(difference)
            if difference.pattern:
                yield f"pattern: {difference.pattern}"
        if rest := [difference.name for difference in self.differences[_MOST_SHOWN:]]:
            yield f"also different: {wording.some(rest, 4)}"

    def _accuracy(self) -> Iterator[str]:
        if any(self.errors.values()) and (self.more_accurate or self.verdict == "round-off"):
            f, g = map(_size, self.errors.values())
            # Of two functions that differ, the one that rounds less may well be the buggy one.
            claim = "rounds less" if self.verdict == "different" else "is more accurate"
            yield f"{self.more_accurate or 'neither'} {claim}: rounding moves f by {f} and g by {g}"


@dataclass(repr=False, eq=False)
class Verification(_Shown):
    """The result of `verify`. It is true if the verdict is `correct`."""

    verdict: Literal["correct", "wrong", "inconclusive"]
    reason: str
    notes: list[str] = field(default_factory=list)
    lines: list[Related] = field(default_factory=list)
    checked: list[str] = field(default_factory=list)  # the inputs and parameters, by name
    wrong: list[str] = field(default_factory=list)
    stops: list[Related] = field(default_factory=list)  # the stop-gradients held constant
    evaluations: int = 0
    resolution: float | None = None  # if `correct`: an error of this relative size would have shown

    def __bool__(self) -> bool:
        return self.verdict == "correct"

    def _page(self) -> Page:
        tone = _TONES.get(self.verdict, "good")
        return Page(self.verdict, tone, self.reason, [], self.notes, self.lines, stops=self.stops)


@dataclass(repr=False, eq=False)
class Influence(_Shown):
    """The result of `influence`: one boolean map for each pair of an output and an input."""

    maps: dict[tuple[str, str], Tensor]  # the output's kept axes, then the input's
    notes: list[str]
    _output_ranks: dict[str, int]

    @property
    def map(self) -> Tensor:
        """The one map. With several outputs or inputs, a matrix of them all, flattened."""
        if len(self.maps) == 1:
            return next(iter(self.maps.values()))
        rows = [
            torch.cat([self._matrix(pair) for pair in self.maps if pair[0] == output], dim=1)
            for output in self._output_ranks
        ]
        return torch.cat(rows)

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        return self.map.numpy().astype(dtype or bool)

    def _matrix(self, pair: tuple[str, str]) -> Tensor:
        found, rank = self.maps[pair], self._output_ranks[pair[0]]
        return found.reshape(found.shape[:rank].numel(), found.shape[rank:].numel())

    def _page(self) -> Page:
        grids = [self._grid(*pair) for pair in list(self.maps)[: 2 * _MOST_SHOWN]]
        hidden = len(self.maps) - len(grids)
        more = [f"{hidden} more maps are in .maps"] if hidden else []
        return Page("influence", "plain", self._summary(), [], self.notes + more, [], grids)

    def _grid(self, output: str, name: str) -> Grid:
        found, rank = self.maps[output, name], self._output_ranks[output]
        if rank == 0 and found.ndim == 2:
            return Grid.of_map(f"the elements of {name}", found)
        rows, columns = (
            f"{what} {tuple(shape)}, flattened" if len(shape) > 1 else what
            for what, shape in ((output, found.shape[:rank]), (name, found.shape[rank:]))
        )
        return Grid.of_map(f"rows: {rows}; columns: {columns}", self._matrix((output, name)))

    def _summary(self) -> str:
        whole = self.map
        reached, total = int(whole.sum()), whole.numel()
        if len(self.maps) > 1 or any(self._output_ranks.values()):
            return f"{reached:,} of {wording.count(total, 'output-input pair')} connected"
        summary = f"the output depends on {reached:,} of {wording.count(total, 'element')}"
        if 0 < reached < min(9, total):
            places = (at[0] if len(at) == 1 else at for at in whole.nonzero().tolist())
            summary += f": {', '.join(map(str, places))}"
        return summary


def percent(share: float) -> str:
    """With two digits, as "0.31%"."""
    return f"{float(f'{100 * share:.2g}'):g}%"


def _size(number: float) -> str:
    return f"{number:.1e}" if number else "0"
