"""The verdict of `verify` for a function that can run in float64."""

from __future__ import annotations

from typing import Literal

import torch

from gradproof.numeric import floats
from gradproof.numeric.errors import Failed, Inconclusive, NoFloat64
from gradproof.numeric.rerun.fidelity import require_repeatable
from gradproof.numeric.results import Verification
from gradproof.numeric.verification import locate_call, locate_element
from gradproof.numeric.verification.baseline import Baseline, non_finite
from gradproof.numeric.verification.directions import Style
from gradproof.numeric.verification.finite_differences import TOLERANCE, Direction, Point, Slope
from gradproof.numeric.verification.locate_element import Fault

Verdict = tuple[Literal["correct", "wrong"], str]


class Float64Verifier:
    """Works out the verdict, and fills in the evidence on the way."""

    def __init__(self, baseline: Baseline, result: Verification) -> None:
        self.baseline, self.result = baseline, result
        self.subject, self.point = baseline.subject, baseline.in_float64()
        self._names = self.subject.names_of
        self.directions = baseline.directions
        self.faint: list[int] = []  # tensors in whose gradient an error would not have shown

    def verdict(self) -> Verdict:
        point = self.point
        if self.baseline.non_finite or non_finite(point.gradients):
            return self._judge_non_finite()
        outcome = self._examine(point)
        if outcome is True:
            return self._correct()

        require_repeatable(self.subject, point.values, self.subject.values())
        if point.centre is None or abs(point.rise(point.centre, point.values)) > 1e-5 * point.size:
            raise Inconclusive("fn changes when its stop-gradients are held; try strict=True")
        self.baseline.require_exact_gradient()
        enlarged = self.directions.enlarge(point)
        if pinned := self.directions.pin_jumps(point):
            self.result.notes.append(
                f"not checked: the round values in {self._names(pinned)}, where fn has no "
                "derivative, as with labels, masks and padding"
            )
        if pinned or enlarged:
            outcome = self._examine(point)
        return self._correct() if outcome is True else self._judge_nearby(outcome)

    def _examine(self, point: Point) -> Slope | bool:
        """A slope that differs; or else whether the slopes were shown to agree."""
        is_proved = is_doubted = False
        used: Direction = {}
        for style, group in self._tests(point):
            if style == "unit" and is_proved:
                break
            faint = is_proved or bool(group)
            slope = point.measure(self.directions.draw(style, group, used), faint=faint)
            if self._matters(point, slope):
                return slope
            is_doubted |= slope.is_doubtful and not slope.differs
            is_proved = is_proved or (not group and self._covers_everything(slope, style))
            used |= slope.direction
        return is_proved and not is_doubted

    def _tests(self, point: Point) -> list[tuple[Style, list[int] | None]]:
        """Each is a way to draw a direction, and the tensors that move in it, if not all."""
        tests: list[tuple[Style, list[int] | None]] = [("tensor", None), ("element", None)]
        tests += [("tensor", group) for group in self.directions.faint_groups(point)]
        return [*tests, ("unit", None)]

    def _matters(self, point: Point, slope: Slope) -> bool:
        """A tiny gap may be a large one in a few elements, or just a constant's last digits."""
        if not slope.differs or slope.relative_gap >= 10 * TOLERANCE:
            return slope.differs
        return locate_element.localize(point, slope, self.directions) is not None

    def _covers_everything(self, slope: Slope, style: Style) -> bool:
        """Moves in proportion to each element leave the zeros untested."""
        is_measured = slope.agrees or slope.differs
        return is_measured and (style != "element" or not self.directions.has_zeros())

    def _judge_nearby(self, here: Slope | bool) -> Verdict:
        """A kink or a tie vanishes a short way off. A wrong backward doesn't."""
        for inward in (False, True):
            near = self._shifted(self.directions.offset(inward=inward))
            there = self._examine(near) if near else False
            if near and isinstance(there, Slope) and self._is_steady(near, there):
                if fault := locate_element.localize(near, there, self.directions):
                    return self._wrong(fault)
            elif there is True:
                return self._judge_the_point_itself(here, inward)
        run = self.subject.native_run
        # Such code may take float64, and compute in less.
        raise (NoFloat64 if run.has_custom_functions or run.exports else Inconclusive)(
            "central differences don't settle at any step size: fn is too rough or ill-conditioned "
            "here, or part of it runs in low precision outside torch"
        )

    def _judge_the_point_itself(self, here: Slope | bool, inward: bool) -> Verdict:
        if isinstance(here, Slope) and self._has_a_derivative(here, inward):
            fault = locate_element.localize(self.point, here, self.directions)
            if fault:
                self.result.notes.append("the gradient is right close by, but not at these values")
                return self._wrong(fault)
        self.result.notes.append(
            "differences can't be trusted at these exact inputs, as on a kink or a tie, so the "
            "check was made a thousandth away"
        )
        return self._correct()

    def _shifted(self, offset: Direction) -> Point | None:
        try:
            near = Point(self.subject, self.point.weights, self.point.holds, offset)
        except Failed:  # outside the function's domain
            return None
        return (
            near if self.point.resembles(near.values) and not non_finite(near.gradients) else None
        )

    def _is_steady(self, near: Point, slope: Slope) -> bool:
        """If autograd's own slope swings within one step, differences have missed something."""
        step = min(slope.step, 1e-7)
        for side in (step, -step):
            moves = slope.direction
            beside = self._shifted({k: v + side * moves.get(k, 0) for k, v in near.offset.items()})
            if beside and abs(beside.claim(moves)[0] - slope.claimed) < slope.gap / 10:
                return True
        return False

    def _has_a_derivative(self, slope: Slope, inward: bool) -> bool:
        """It does if the gradients on every side tend to the measured slope."""
        for _ in range(8):
            near = self._shifted(self.directions.offset(inward=inward))
            if not near or abs(near.claim(slope.direction)[0] - slope.measured) > slope.gap / 20:
                return False
        return True

    def _judge_non_finite(self) -> Verdict:
        point, in_float64 = self.point, non_finite(self.point.gradients)
        keys = in_float64 or self.baseline.non_finite
        self.result.lines = locate_call.non_finite_culprit(
            point, torch.float64 if in_float64 else None
        )
        precision = "" if in_float64 else f" in {floats.name(self.subject.native_run.coarsest)}"
        problem = f"the gradient of {self._names(keys)} is non-finite (NaN or inf){precision}"
        if not self._has_a_finite_derivative(keys, must_agree=not in_float64):
            raise Inconclusive(f"{problem}, and no finite derivative can be measured here")
        self.result.wrong = [self.subject.name_of(key) for key in keys]
        return "wrong", f"{problem}, though the derivative is finite"

    def _has_a_finite_derivative(self, keys: list[int], *, must_agree: bool) -> bool:
        point = self.point
        for key, gradient in point.gradients.items():
            point.gradients[key] = None if gradient is None else gradient.nan_to_num(0, 0, 0)
        slope = point.measure(self.directions.draw("tensor", keys))
        limit = 1e-4 * abs(slope.measured) + 100 * point.rounding(1e-7)
        return (
            (slope.agrees or (not must_agree and slope.error <= limit))
            and point.bend(slope.direction, 1e-6) <= limit + 1e-4 * slope.scale
            and all(floats.all_finite(point.values[path]) for path in point.weights)
        )

    def _wrong(self, fault: Fault) -> Verdict:
        result = self.result
        wrong = [key for key in self.baseline.keys if key in fault.wrong]
        result.wrong = [self.subject.name_of(key) for key in wrong]
        result.notes.insert(0, fault.evidence())
        if fault.unsplit:
            result.notes.append(f"some of these are wrong too: {self._names(fault.unsplit)}")
        result.lines = locate_call.culprit(fault.point, fault.whole.gap)
        blamed = [line.location for line in result.lines]  # `detach().numpy()` is not deliberate.
        result.stops = [stop for stop in result.stops if stop.location not in blamed]
        return (
            "wrong",
            f"autograd's gradient is not the derivative for {self._names(wrong)}",
        )

    def _correct(self) -> Verdict:
        parts = self.directions.parts(self.point)
        self.faint = [key for key, part in parts.items() if 0 < part < 1e-8 * self.point.size]
        self.result.resolution = TOLERANCE
        return "correct", ""
