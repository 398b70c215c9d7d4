"""`verify`: does autograd's gradient equal the derivative?"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable
from typing import Any, Literal

import torch

from gradproof.numeric import floats
from gradproof.numeric.errors import Inconclusive
from gradproof.numeric.rerun.fidelity import require_repeatable
from gradproof.numeric.rerun.rerunner import Rerunner
from gradproof.numeric.results import Verification
from gradproof.numeric.verification import locate_call, locate_element
from gradproof.numeric.verification.baseline import Baseline, non_finite
from gradproof.numeric.verification.directions import Style
from gradproof.numeric.verification.finite_differences import TOLERANCE, Direction, Point, Slope
from gradproof.numeric.verification.locate_element import Fault
from gradproof.report import Related, wording
from gradproof.source.location import locate

Verdict = tuple[Literal["correct", "wrong"], str]

# Their gradient is right on average over the noise, but not for the noise that one seed gives.
_REJECTION_SAMPLERS = {"_standard_gamma", "_sample_dirichlet"}


def verify(fn: Callable[..., Any], *inputs: Any, strict: bool = False) -> Verification:
    """Does autograd's gradient of `fn(*inputs)` equal the derivative?

    The check covers the inputs and every parameter reached, by central differences in float64.
    Values behind `detach` and `no_grad` are held constant, unless `strict`. If some inputs
    require a gradient only those are checked; otherwise every floating-point input is.

    >>> verify(torch.sin, torch.randn(3)).verdict
    'correct'
    >>> verify(lambda x: x * x.sum().item(), torch.randn(3)).verdict
    'wrong'
    """
    subject, result = Rerunner("fn", fn, inputs), Verification("inconclusive", "")
    try:
        baseline = Baseline(subject, result.notes, strict=strict)
        if not strict:
            found = {locate(*where): kind for where, kind in baseline.point.stops.found.items()}
            by_line = {(at.file, at.line): Related(kind, at) for at, kind in found.items()}
            result.stops = list(by_line.values())
        result.checked = [subject.name_of(key) for key in baseline.keys]
        result.verdict, result.reason = _Verifier(baseline, result).verdict()
    except Inconclusive as reason:
        result.reason = str(reason)
    result.evaluations = subject.runs
    return result


class _Verifier:
    """Works out the verdict, and fills in the evidence on the way."""

    def __init__(self, baseline: Baseline, result: Verification) -> None:
        self.baseline, self.result = baseline, result
        self.subject, self.point = baseline.subject, baseline.point
        self.directions = baseline.directions

    def verdict(self) -> Verdict:
        point = self.point
        if self.baseline.non_finite or non_finite(point.gradients):
            return self._judge_non_finite()
        outcome = self._examine(point)
        if outcome is True:
            return self._correct()

        require_repeatable(self.subject, point.values)
        if point.centre is None or abs(point.rise(point.centre, point.values)) > 1e-5 * point.size:
            raise Inconclusive("fn changes when its stop-gradients are held; try strict=True")
        if any(name in _REJECTION_SAMPLERS for name, _ in self.subject.native_run.draws):
            raise Inconclusive(
                "fn samples from a Gamma, Beta or Dirichlet distribution, whose gradient is right "
                "only on average, so differences can't check it"
            )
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
        directions = self.directions
        tests: list[tuple[Style, list[int] | None]] = [("tensor", None), ("element", None)]
        tests += [("tensor", group) for group in directions.faint_groups(point)]
        tests.append(("unit", None))
        is_proved = is_doubted = False
        for style, group in tests:
            if style == "unit" and is_proved:
                break
            slope = point.measure(directions.draw(style, group), faint=is_proved or bool(group))
            # A tiny gap may be a large one in a few elements, or just a constant's last digits.
            is_tiny = slope.relative_gap < 10 * TOLERANCE
            if slope.differs and (not is_tiny or locate_element.localize(point, slope, directions)):
                return slope
            is_doubted |= slope.is_doubtful and not slope.differs
            if not group and (slope.agrees or slope.differs):
                is_proved = is_proved or style != "element" or not directions.has_zeros()
            del slope  # A direction is as large as the model.
        return is_proved and not is_doubted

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
        raise Inconclusive(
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
        except Exception:  # outside the function's domain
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
        for key, gradient in point.gradients.items():
            point.gradients[key] = None if gradient is None else gradient.nan_to_num(0, 0, 0)
        slope = point.measure(self.directions.draw("tensor", keys))
        limit = 1e-4 * abs(slope.measured) + 100 * point.rounding(1e-7)
        exists = slope.agrees or (bool(in_float64) and slope.error <= limit)
        exists = exists and point.bend(slope.direction, 1e-6) <= limit + 1e-4 * slope.scale
        if not exists or not all(floats.all_finite(point.values[path]) for path in point.weights):
            raise Inconclusive(f"{problem}, and no finite derivative can be measured here")
        self.result.wrong = [self.subject.name_of(key) for key in keys]
        return "wrong", f"{problem}, though the derivative is finite"

    def _wrong(self, fault: Fault) -> Verdict:
        result, gradients = self.result, fault.point.gradients
        wrong = [key for key in self.baseline.keys if key in fault.wrong]
        result.wrong = [self.subject.name_of(key) for key in wrong]
        result.notes.insert(0, fault.evidence())
        if fault.unsplit:
            result.notes.append(f"some of these are wrong too: {self._names(fault.unsplit)}")
        result.lines = locate_call.culprit(fault.point, fault.whole.gap)
        blamed = [line.location for line in result.lines]  # `detach().numpy()` is not deliberate.
        result.stops = [stop for stop in result.stops if stop.location not in blamed]
        unasked = [key for key in wrong if key in self.subject.forced and gradients[key] is None]
        if unasked and len(self.subject.forced) > len(unasked):
            result.notes.append(
                f"if {self._names(unasked)} needs no gradient, call requires_grad_() on the inputs "
                "that do"
            )
        return "wrong", f"autograd's gradient is not the derivative for {self._names(wrong)}"

    def _correct(self) -> Verdict:
        keys, point = self.baseline.keys, self.point
        if unreached := [key for key in keys if point.gradients.get(key) is None]:
            self.result.notes.append(f"no gradient reaches {self._names(unreached)}; none is due")
        parts = self.directions.parts(point)
        if faint := [key for key, part in parts.items() if 0 < part < 1e-8 * point.size]:
            self._check_functions_alone(faint)
            self.result.notes.append(
                f"the gradient of {self._names(faint)} is zero, or too faint for differences to "
                "show an error in it"
            )
        count = wording.count(sum(t.numel() for t in self.directions.tensors.values()), "element")
        reason = f"autograd's gradient equals the derivative for {self._names(keys)} ({count})"
        return "correct", reason

    def _check_functions_alone(self, faint: list[int]) -> None:
        """A wrong backward may hide behind a vanishing gradient, but not when it is alone."""
        if inspect.ismethod(fn := self.subject.fn) and isinstance(fn.__self__, type):
            return  # This is such a check already.
        for apply, args, lines in locate_call.custom_calls(self.point):
            if _is_wrong(apply, args):
                self.result.lines = lines
                raise Inconclusive(
                    "a custom backward is wrong on its own, but the gradient of "
                    f"{self._names(faint)} is too faint to show whether that matters"
                )

    def _names(self, keys: Iterable[int]) -> str:
        return wording.some([self.subject.name_of(key) for key in keys], 4)


def _is_wrong(apply: Callable[..., Any], args: tuple[Any, ...]) -> bool:
    try:
        return verify(apply, *args).verdict == "wrong"
    except Exception:  # It can't be called out of its context.
        return False
