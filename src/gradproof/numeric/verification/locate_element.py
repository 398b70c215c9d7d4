"""From a slope that is wrong to the tensors, and the element, that make it so."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import get_args

import torch

from gradproof.numeric.rerun.rerunner import SCALAR_WEIGHT
from gradproof.numeric.verification.directions import Directions, Style
from gradproof.numeric.verification.finite_differences import (
    AGREEMENT,
    TOLERANCE,
    Direction,
    Point,
    Slope,
)

_MOST_SPLITS = 128


@dataclass
class Fault:
    """A wrong gradient, borne out by a second test on one tensor alone."""

    point: Point
    key: int
    whole: Slope  # through all of that tensor
    index: tuple[int, ...]
    single: Slope  # through its element at `index`
    wrong: set[int]
    unsplit: list[int] = field(default_factory=list)  # some of these are wrong too

    def evidence(self) -> str:
        name, single = self.point.subject.name_of(self.key), self.single
        if self.point.gradients.get(self.key) is None:
            return f"{name} affects the output, but gets no gradient"
        if not single.differs:
            return f"the gradient of {name} is off by {self.whole.relative_gap:.1e} of its size"
        unit = float(self.whole.direction[self.key][self.index])
        unit *= SCALAR_WEIGHT if self._is_scalar else 1
        claimed, measured = single.claimed / unit + 0, single.measured / unit + 0
        return (
            f"at {name}{list(self.index) or ''}, autograd gives {claimed:.7g} and the derivative "
            f"is {measured:.7g}{''.join(self._remarks())}"
        )

    @property
    def _is_scalar(self) -> bool:
        return sum(weight.numel() for weight in self.point.weights.values()) == 1

    def _remarks(self) -> Iterator[str]:
        here, overall = (
            s.claimed / s.measured if s.measured else math.nan for s in (self.single, self.whole)
        )
        if not self._is_scalar:
            yield ", for a random weighting of the outputs"
        is_one_of_many = self.whole.direction[self.key].numel() > 1
        if is_one_of_many and here and math.isclose(here, overall, rel_tol=1e-6):
            yield f"; the whole gradient is {here:.6g} times what it should be"
        if self._is_scalar and math.isclose(overall, 1 / SCALAR_WEIGHT, rel_tol=1e-6):
            yield ", as if the backward forgot to multiply by the gradient that it is given"


def localize(point: Point, slope: Slope, directions: Directions) -> Fault | None:
    """None if the gap is not borne out, or is only the last digits of a constant."""
    gaps, unsplit = _tensors(point, slope)
    worst = sorted(gaps, key=lambda key: -abs(gaps[key]))[:3]
    fault = next(filter(None, (_confirm(point, key, directions) for key in worst)), None)
    if fault:
        _add_the_others(fault, slope, gaps, unsplit, directions)
    return fault


def _add_the_others(
    fault: Fault, slope: Slope, gaps: dict[int, float], unsplit: list[int], directions: Directions
) -> None:
    """With the large gaps out of the way, smaller ones show."""
    point = fault.point
    for _ in range(4):
        fault.wrong |= {key for key in gaps if _recurs(point, slope, key, gaps[key])}
        fault.unsplit = unsplit
        rest = [key for key in directions.tensors if key not in fault.wrong]
        if unsplit or not rest or not (slope := point.measure(directions.draw(keys=rest))).differs:
            break
        gaps, unsplit = _tensors(point, slope)


def _confirm(point: Point, key: int, directions: Directions) -> Fault | None:
    for style in get_args(Style):
        whole = point.measure(directions.draw(style, [key]))
        if whole.differs:
            index, single = _element(point, whole)
            usual = whole.scale / math.sqrt(whole.direction[key].numel())
            is_local = single.differs and single.gap > TOLERANCE * max(usual, single.scale)
            is_wrong = is_local or whole.relative_gap > TOLERANCE
            return Fault(point, key, whole, index, single, {key}) if is_wrong else None
    return None


def _recurs(point: Point, slope: Slope, key: int, gap: float) -> bool:
    """A gap that comes from stepping over a kink changes with the step."""
    direction = {key: slope.direction[key]}
    if abs(gap) <= TOLERANCE * point.claim(direction)[1]:
        return False
    gaps = (_gap(point, direction, slope.step * factor) for factor in (0.3, 3))
    return any(math.isclose(gap, other, rel_tol=0.1) for other in gaps)


def _tensors(point: Point, slope: Slope) -> tuple[dict[int, float], list[int]]:
    """Each suspect tensor's share of the gap, and the tensors that there was no time for.

    Slopes add up, so measuring one half of a group gives the other half for free.
    """
    gaps: dict[int, float] = {}
    unsplit: list[int] = []
    groups = [(list(slope.direction), slope.measured - slope.claimed)]
    splits = 0
    while groups:
        keys, gap = groups.pop()
        if len(keys) == 1:
            gaps[keys[0]] = gap
        elif splits == _MOST_SPLITS:
            unsplit += keys
        else:
            splits += 1
            first, second = keys[: len(keys) // 2], keys[len(keys) // 2 :]
            part = _gap(point, {key: slope.direction[key] for key in first}, slope.step)
            for half, share in ((second, gap - part), (first, part)):
                _, scale = point.claim({key: slope.direction[key] for key in half})
                if abs(share) > max(4 * slope.error, AGREEMENT * scale):
                    groups.append((half, share))
    return gaps, unsplit


def _element(point: Point, slope: Slope) -> tuple[tuple[int, ...], Slope]:
    """Follow the larger share of one tensor's gap down to one element, and measure that."""
    ((key, move),) = slope.direction.items()

    def only(start: int, end: int) -> Direction:
        kept = torch.zeros_like(move)
        kept.view(-1)[start:end] = move.view(-1)[start:end]
        return {key: kept}

    start, end, gap = 0, move.numel(), slope.measured - slope.claimed
    while end - start > 1:
        middle = (start + end) // 2
        part = _gap(point, only(start, middle), slope.step)
        if abs(part) >= abs(gap - part):
            end, gap = middle, part
        else:
            start, gap = middle, gap - part
    index = torch.unravel_index(torch.tensor(start, device="cpu"), move.shape) if move.ndim else ()
    return tuple(map(int, index)), point.measure(only(start, end))


def _gap(point: Point, direction: Direction, step: float) -> float:
    return point.central(direction, step) - point.claim(direction)[0]
