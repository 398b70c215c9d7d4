"""Autograd's slope along a direction, beside the slope that central differences measure."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from gradproof._torch import trees
from gradproof.numeric import floats
from gradproof.numeric.errors import Failed
from gradproof.numeric.rerun.copies import Adjust
from gradproof.numeric.rerun.rerunner import Rerunner, Values
from gradproof.numeric.verification.stop_gradients import Holds, Stops

Direction = dict[int, Tensor]  # how far each outside tensor moves per unit step, by id

AGREEMENT = 1e-7  # slopes this close, relative to their size, agree
TOLERANCE = 1e-5  # and only slopes further apart than this are wrong

_FIRST_STEP = 1e-6
_SMALLER = (1e-7, 1e-8, 1e-9)  # to stay clear of kinks and curvature
_LARGER = (1e-4, 1e-5, 1e-3, 1e-2)  # to rise above rounding


@dataclass(frozen=True)
class Slope:
    direction: Direction
    claimed: float  # by autograd
    scale: float  # what `claimed` would be if its terms didn't cancel
    measured: float = math.nan
    step: float = _FIRST_STEP
    error: float = math.inf  # of `measured`
    bend: float = math.inf  # between the slopes on the two sides
    closest: float = 0.0  # the least gap at any step
    agrees: bool = False

    @property
    def gap(self) -> float:
        return abs(self.measured - self.claimed)

    @property
    def relative_gap(self) -> float:
        return self.gap / max(self.scale, abs(self.measured), 1e-300)

    @property
    def is_doubtful(self) -> bool:
        """There is a gap that matters, though it may be a kink's."""
        return not self.agrees and self.gap > 5 * self.error and self.relative_gap > TOLERANCE

    @property
    def differs(self) -> bool:
        """The gap is far beyond the error, is there at every step, and isn't a kink's."""
        is_clear = self.gap > 20 * self.error and self.gap > 2 * self.bend
        return not self.agrees and is_clear and self.closest > self.gap / 4


@dataclass
class Point:
    """The function's outputs and gradients at the given inputs, or `offset` away from them.

    The outputs count as one number: their sum, with random weights.
    """

    subject: Rerunner
    weights: Values
    holds: Holds
    offset: Direction = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.stops = Stops(self.holds)
        with self.subject.run(adjust=self.moved(), observers=[self.stops]) as run:
            self.values = run.values
            self.gradients = run.gradients(self.weights)
        self.size = math.hypot(
            *(
                _norm(weight * self.values[path].nan_to_num(0, 0, 0))
                for path, weight in self.weights.items()
            )
        )
        self._centre: Values | None = None

    def moved(self, direction: Direction | None = None, step: float = 0.0) -> Adjust:
        return moving((self.offset, 1.0), (direction or {}, step))

    def evaluate(self, direction: Direction, step: float) -> Values | None:
        """The outputs one step away; None if that is outside the function's domain."""
        try:
            values = self.stops.replay(self.subject, self.moved(direction, step))
        except Failed:
            return None
        return values if self.resembles(values) else None

    def resembles(self, values: Values) -> bool:
        return floats.same_shapes(values, self.values) and all(
            torch.equal(values[path].isfinite(), self.values[path].isfinite())
            for path in self.weights
        )

    @property
    def centre(self) -> Values | None:
        if self._centre is None:
            self._centre = self.evaluate({}, 0.0)
        return self._centre

    def rise(self, high: Values | None, low: Values | None) -> float:
        if high is None or low is None:
            return math.nan
        return sum(
            floats.dot(weight, floats.difference(high[path], low[path]))
            for path, weight in self.weights.items()
        )

    def central(self, direction: Direction, step: float) -> float:
        ahead, behind = self.evaluate(direction, step), self.evaluate(direction, -step)
        return self.rise(ahead, behind) / (2 * step)

    def claim(self, direction: Direction) -> tuple[float, float]:
        """Autograd's slope, and its scale."""
        return floats.project((self.gradients.get(key), move) for key, move in direction.items())

    def rounding(self, step: float) -> float:
        """The least error that rounding the outputs leaves in a central difference."""
        return 2 * floats.EPSILON * self.size / step

    def measure(self, direction: Direction, *, faint: bool = False) -> Slope:
        """Try steps until one agrees with autograd. A `faint` slope may be lost in rounding."""
        claimed, scale = self.claim(direction)
        slopes: dict[float, float] = {}
        least = 0.0
        for step in self._steps(scale):
            if step < least:
                continue
            slopes[step] = slope = self.central(direction, step)
            allowed = self._allowed(step, slope, scale, faint=faint)
            if not abs(slope - claimed) <= allowed:
                continue
            if step < _FIRST_STEP and self._is_a_stair(direction, claimed, slopes[_FIRST_STEP]):
                least = _FIRST_STEP
            elif scale or step >= 1e-4:  # A small step may be too small to show anything.
                return Slope(direction, claimed, scale, slope, step, allowed, agrees=True)
        return self._best(
            direction, claimed, scale, {h: s for h, s in slopes.items() if h >= least}
        )

    def _steps(self, scale: float) -> tuple[float, ...]:
        is_noisy = self.rounding(_FIRST_STEP) > AGREEMENT * scale / 30
        return (_FIRST_STEP, *(_LARGER + _SMALLER if is_noisy else _SMALLER + _LARGER))

    def _allowed(self, step: float, slope: float, scale: float, *, faint: bool) -> float:
        """How far a measured slope may be from autograd's, and still agree."""
        lost, is_zero = 30 * self.rounding(step), scale < 1e-13 * self.size
        if step < 1e-4:
            return AGREEMENT * scale + min(lost, 4 * AGREEMENT * scale)
        is_lost = is_zero or (faint and (lost < 1e-4 * scale or step == max(_LARGER)))
        return AGREEMENT * scale + lost * is_lost + self._absorbed(1e-2) * (slope == 0)

    def _absorbed(self, step: float) -> float:
        """A slope that adding to 1 would wipe out, as in a saturated softmax."""
        return 16 * floats.EPSILON * math.hypot(*map(_norm, self.weights.values())) / step

    def _is_a_stair(self, direction: Direction, claimed: float, first: float) -> bool:
        """A float32 detour through NumPy ignores tiny steps, so agreement there means nothing."""
        gap = abs(first - claimed)
        is_steady = abs(self.central(direction, 1e-4) - first) < gap / 3
        return is_steady and self.bend(direction, 1e-4) < gap / 4

    def _best(
        self, direction: Direction, claimed: float, scale: float, slopes: Mapping[float, float]
    ) -> Slope:
        """Trust the step whose slope the next smaller step confirms best."""
        errors = self._errors(slopes)
        if not errors:
            return Slope(direction, claimed, scale)
        step = min(errors, key=errors.__getitem__)
        measured, error = slopes[step], errors[step]
        gap = abs(measured - claimed)
        finite = {h: slope for h, slope in slopes.items() if math.isfinite(slope)}
        closest = min(abs(slope - claimed) for slope in finite.values())
        # Wild swings average out over a large step, which is not the same as settling.
        swing = max(abs(slope - measured) * h for h, slope in finite.items() if h <= step)
        if swing > 1e-4 * max(self.size, abs(measured)):
            return Slope(direction, claimed, scale)
        is_close = max(gap, error) <= 3 * TOLERANCE * scale and gap <= 20 * error
        agrees = is_close or measured == scale == 0
        bend = self.bend(direction, step)
        return Slope(direction, claimed, scale, measured, step, error, bend, closest, agrees)

    def _errors(self, slopes: Mapping[float, float]) -> dict[float, float]:
        return {
            large: abs(slopes[large] - slopes[small])
            + 8 * self.rounding(large)
            + self._absorbed(small) * (slopes[small] == 0)
            for small, large in itertools.pairwise(sorted(slopes))
            if math.isfinite(slopes[large] - slopes[small])
        }

    def bend(self, direction: Direction, step: float) -> float:
        """How far the slopes on the two sides differ, beyond what curvature accounts for."""
        wide, narrow = (
            sum(self.rise(self.evaluate(direction, side), self.centre) for side in (s, -s)) / s
            for s in (step, step / 10)
        )
        bend = abs(narrow - wide / 10)
        return bend if math.isfinite(bend) else math.inf


def moving(*moves: tuple[Direction, float]) -> Adjust:
    def adjust(original: Tensor, copy: Tensor) -> None:
        for direction, step in moves:
            if id(original) in direction:
                trees.real(copy).add_(direction[id(original)], alpha=step)

    return adjust


def _norm(tensor: Tensor) -> float:
    return float(tensor.norm())
