"""Notes the values that look like losses, for the rules on terms that do nothing."""

from __future__ import annotations

from functools import partial
from types import FrameType
from typing import Any

import torch

from gradproof._torch import private, stats
from gradproof._torch.readings import Readings
from gradproof.source.frames import Sites
from gradproof.trace import optable
from gradproof.trace.records import STATED, Comparison, Difference, Scalar, Trace, Value, leaves_of

_MOST_SAMPLES = 8  # of one line's results
_MOST_IN_ONE_STEP = 2
_MOST_ZERO_STEPS = 16
_DIVERGENCE_NOISE = 1e-6


class Losses:
    """Records single numbers with a history, and differences that may always be zero."""

    def __init__(self, trace: Trace, sites: Sites, readings: Readings) -> None:
        self._trace = trace
        self._sites = sites
        self._readings = readings

    def scalar(self, value: Value, frame: FrameType) -> None:
        trace = self._trace
        known, step = trace.scalars.get(value.site), trace.step
        if known is None:
            known = trace.scalars[value.site] = Scalar(self._sites.deep(frame), [], step)
        known.last_step = step
        samples = known.samples
        is_enough = len(samples) >= _MOST_IN_ONE_STEP and samples[-_MOST_IN_ONE_STEP][0] == step
        if len(samples) < _MOST_SAMPLES and not is_enough:
            samples.append((step, value))

    def difference(self, value: Value, result: torch.Tensor) -> None:
        """Both operands come from the same leaves. Measure the result until it is not zero."""
        differences = self._trace.differences
        known = differences.get(value.site) or differences.setdefault(value.site, Difference(value))
        if known.was_nonzero or len(known.zero_steps) >= _MOST_ZERO_STEPS:
            return
        if not private.is_being_traced():
            self._readings.later(partial(_note, known, self._trace.step), stats.extremes(result))


def _note(difference: Difference, step: int, extremes: list[Any]) -> None:
    """A divergence of equal sides is rounding noise, which unlike a small one is often negative."""
    noise = _DIVERGENCE_NOISE if difference.value.op == "kl_div" else 0
    if len(extremes) != 2 or not all(e is not None and abs(e) <= noise for e in extremes):
        difference.was_nonzero = True
    elif extremes[1] <= 0:
        difference.zero_steps.add(step)


def have_one_source(left: Value, right: Value) -> bool:
    """Do both come from the same leaves, one of them perhaps through a stop-gradient?"""
    if left.leaves and right.leaves:
        return left.leaves == right.leaves
    stops = [cut for cut in (right if left.leaves else left).cuts if cut.kind in STATED]
    return leaves_of(stops) == left.leaves | right.leaves


def follow_constant(value: Value, inputs: list[Value]) -> None:
    """Carry a comparison of two constants along, to see whether it ends as a term of the loss."""
    op = value.op
    compares = op in optable.LOSSES or (op == "sub" and not value.site.library)
    if compares and len(inputs) >= 2 and not (inputs[0].scalar or inputs[1].scalar):
        left, right = (source.from_weights or source.leaf is not None for source in inputs[:2])
        value.comparison = Comparison(value.site, op != "sub", left != right)
    elif op in optable.KEEPS_SQUARE or op in optable.RESHAPES:
        found = next((source.comparison for source in inputs if source.comparison), None)
        if found is not None:
            value.comparison = (
                found._replace(is_measured=True) if op in optable.MAGNITUDES else found
            )
