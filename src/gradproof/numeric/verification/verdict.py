"""`verify`: does autograd's gradient equal the derivative?"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from gradproof.numeric import floats
from gradproof.numeric.errors import Failed, Inconclusive, NoFloat64, their_errors_as_raised
from gradproof.numeric.rerun.rerunner import Rerunner
from gradproof.numeric.results import Verification, percent
from gradproof.numeric.verification import custom_calls, locate_call
from gradproof.numeric.verification.as_written import AsWritten, Readings
from gradproof.numeric.verification.baseline import Baseline
from gradproof.numeric.verification.in_float64 import Float64Verifier
from gradproof.numeric.verification.stop_gradients import Stops
from gradproof.report import Related, wording


def verify(fn: Callable[..., Any], *inputs: Any, strict: bool = False) -> Verification:
    """Does autograd's gradient of `fn(*inputs)` equal the derivative?

    The check covers the inputs and every parameter reached, by differences: in float64, or for
    kernels and compiled code in their own precision. Values behind `detach` and `no_grad` are held
    constant, unless `strict`. If some inputs require a gradient only those are checked; otherwise
    every floating-point input is.

    >>> verify(torch.sin, torch.randn(3)).verdict
    'correct'
    >>> verify(lambda x: x * x.sum().item(), torch.randn(3)).verdict
    'wrong'
    """
    subject, result = Rerunner("fn", fn, inputs), Verification("inconclusive", "")
    try:
        with their_errors_as_raised():
            _Verifier(subject, result, strict=strict).run()
    except Inconclusive as reason:
        result.verdict, result.reason, result.resolution = "inconclusive", str(reason), None
    result.evaluations = subject.runs
    return result


class _Verifier:
    """Chooses the precision, and fills in `result`. A call that `is_alone` isn't taken apart."""

    def __init__(
        self, subject: Rerunner, result: Verification, *, strict: bool, is_alone: bool = False
    ) -> None:
        self.subject, self.result, self.is_alone = subject, result, is_alone
        self._names = self.subject.names_of
        self.baseline = Baseline(subject, result.notes, strict=strict)
        self.result.checked = [subject.name_of(key) for key in self.baseline.keys]

    def run(self) -> None:
        try:
            self._in_float64()
        except NoFloat64 as reason:
            self._as_written(str(reason))
        else:
            if self.result and self.subject.native_run.is_compiled:
                self._as_written("fn is compiled", is_eager_checked=True)
        if self.result:
            self._say_what_is_correct()
        else:
            self._suggest_fewer_inputs()

    def _in_float64(self) -> None:
        verifier = Float64Verifier(self.baseline, self.result)
        self._list(verifier.point.stops)
        self.result.verdict, self.result.reason = verifier.verdict()
        if verifier.faint:
            self._note_faint(verifier.faint, torch.float64)

    def _as_written(self, why: str, *, is_eager_checked: bool = False) -> None:
        function, result = AsWritten(self.baseline), self.result
        self._list(function.stops)
        if self.subject.native_run.is_compiled and not function.is_bare:
            result.notes.append(
                "not checked: the compiled code, in which stop-gradients can't be held. It ran "
                "eagerly; `compare` runs it as it is"
            )
            if is_eager_checked:
                return
        precision = floats.name(self.subject.native_run.coarsest)
        result.notes.append(f"checked in {precision}, since {why}")
        readings = function.readings()
        result.checked = [self.subject.name_of(key) for keys, _ in readings for key in keys]
        if wrong := [(keys, reading) for keys, reading in readings if reading.outcome == "differs"]:
            self._say_what_is_wrong(wrong)
        elif not self._blame_a_hidden_call(readings):
            self._conclude(readings, precision)

    def _blame_a_hidden_call(self, readings: Readings) -> bool:
        """Among many tensors, or behind much noise, a call's error shows only when it is alone."""
        is_blurred = any(len(keys) > 1 or r.outcome == "unclear" for keys, r in readings)
        if lines := self._wrong_call(None) if is_blurred else []:
            self.result.verdict, self.result.lines = "wrong", lines
            self.result.reason = lines[0].label
        return bool(lines)

    def _conclude(self, readings: Readings, precision: str) -> None:
        """No reading differs."""
        outcomes = {key: reading.outcome for keys, reading in readings for key in keys}
        if "unclear" in outcomes.values() or "agrees" not in outcomes.values():
            raise Inconclusive(self._why_unclear(readings, precision))
        if faint := [key for key, outcome in outcomes.items() if outcome == "faint"]:
            self._note_faint(faint, None)
        self.result.verdict = "correct"
        self.result.resolution = max(r.resolution for _, r in readings if r.outcome == "agrees")

    def _why_unclear(self, readings: Readings, precision: str) -> str:
        unclear = [(keys, reading) for keys, reading in readings if reading.outcome != "agrees"]
        names = self._names(key for keys, _ in unclear for key in keys)
        bound = max(reading.resolution for _, reading in unclear)
        hidden = f"any error under {percent(bound)}" if bound < 0.5 else "the slope"
        if self.baseline.is_scalar_in_16_bits:
            self.result.notes.append(
                "one 16-bit number shows little: return the loss in float32, or one for each sample"
            )
        return (
            f"in {precision}, differences don't settle for {names}: rounding, kinks or jumps hide "
            f"{hidden} at every step size"
        )

    def _say_what_is_wrong(self, wrong: Readings) -> None:
        result, keys = self.result, [key for group, _ in wrong for key in group]
        result.verdict, result.resolution = "wrong", None
        result.wrong = [self.subject.name_of(key) for key in keys]
        some = "some of " * (len(keys) > len(wrong))
        result.reason = f"autograd's gradient is not the derivative for {some}{self._names(keys)}"
        group, worst = max(wrong, key=lambda pair: pair[1].gap)
        how = f"off by {percent(worst.gap)}, where rounding explains {percent(worst.noise)}"
        if worst.factor:
            how = f"{worst.factor:.4g} times what it should be"
        result.notes.insert(0, f"the gradient of {self._names(group)} is {how}")
        result.lines = self._wrong_call(None)

    def _say_what_is_correct(self) -> None:
        """What gets no gradient at all comes first: that is rarely what "correct" is taken for."""
        result, baseline = self.result, self.baseline
        tensors = {
            key: tensor
            for key, tensor in baseline.directions.tensors.items()
            if key not in baseline.unreached and self.subject.name_of(key) in result.checked
        }
        said = []
        if baseline.unreached:
            said.append(f"no gradient reaches {self._names(baseline.unreached)}, and none is due")
            result.lines = locate_call.discrete_calls(self.subject, baseline.unreached)
        if tensors or not said:
            count = wording.count(sum(tensor.numel() for tensor in tensors.values()), "element")
            said.append(
                f"autograd's gradient equals the derivative for {self._names(tensors)} ({count}), "
                f"to within {percent(result.resolution or 0)}"
            )
        result.reason = "; ".join(said)

    def _suggest_fewer_inputs(self) -> None:
        forced, wrong = self.subject.forced, self.result.wrong
        unreached = (key for key in self.baseline.unreached if key in forced)
        unasked = [key for key in unreached if self.subject.name_of(key) in wrong]
        if unasked and len(forced) > len(unasked):
            self.result.notes.append(
                f"if {self._names(unasked)} needs no gradient, call requires_grad_() on the inputs "
                "that do"
            )

    def _note_faint(self, keys: list[int], dtype: torch.dtype | None) -> None:
        """A wrong backward may hide behind a vanishing gradient, but not when it is alone."""
        if lines := self._wrong_call(dtype):
            self.result.lines = lines
            raise Inconclusive(
                f"a custom backward is wrong on its own, but the gradient of {self._names(keys)} "
                "is too faint to show whether that matters"
            )
        self.result.notes.append(
            f"the gradient of {self._names(keys)} is zero, or too faint for differences to show "
            "an error in it"
        )

    def _wrong_call(self, dtype: torch.dtype | None) -> list[Related]:
        """The lines of the last custom call whose backward is wrong on its own."""
        for call in reversed([] if self.is_alone else custom_calls.find(self.subject, dtype)):
            if call.is_everything and dtype is None:  # It has just been checked.
                return call.lines if self.result.wrong else []
            result = Verification("inconclusive", "")
            try:
                alone = Rerunner("fn", call.function, call.args)
                _Verifier(alone, result, strict=False, is_alone=True).run()
            except (Failed, Inconclusive):  # It can't be judged out of its context.
                continue
            if result.verdict == "wrong":
                return call.lines
        return []

    def _list(self, stops: Stops) -> None:
        held = (
            (where, kind) for where, kind in stops.found.items() if self.baseline.holds.at(where)
        )
        lines = [Related(kind, where.location) for where, kind in held]
        self.result.stops = list({(s.location.file, s.location.line): s for s in lines}.values())
