"""The verdict `unstable`: equal in exact arithmetic, but as written much of the value is lost."""

from __future__ import annotations

import math
from collections.abc import Collection
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gradproof._torch import private, trees
from gradproof.numeric import floats
from gradproof.numeric.comparison.pair import Pair, Sample
from gradproof.numeric.comparison.steps import Steps, produced, related
from gradproof.numeric.errors import Failed
from gradproof.numeric.rerun.function_mode import Call, Proceed, user_and_library_lines
from gradproof.numeric.rerun.rerunner import GRADIENT, Rerunner, nudging
from gradproof.numeric.results import Comparison, percent
from gradproof.report import Related
from gradproof.source.sites import Instruction
from gradproof.trace import optable

LARGE = 0.1  # of a result's norm. A deep network in bfloat16 loses a few percent.

Operation = tuple[tuple[Instruction, ...], str]  # its lines and its name


def explain(pair: Pair, double: Sample, result: Comparison) -> str | None:
    """The reason for the verdict, if it applies. `double` has f and g agreeing in float64."""
    sensitivities: dict[str, dict[str, float]] = {}
    for name in double.f:
        if name in pair.exact or not _is_far_apart(pair, double, name):
            continue
        errors = {
            side: _distance(pair.native.of(side)[name], double.of(side)[name])
            for side in (pair.f, pair.g)
        }
        side = max(errors, key=errors.__getitem__)
        written, exact = pair.native.of(side)[name], double.of(side)[name]
        if name not in pair.forms["f"].dtypes or _is_in_few_elements(written, exact):
            if side.name not in sensitivities:
                sensitivities[side.name] = _sensitivities(pair, side, double)
            if errors[side] <= 4 * sensitivities[side.name][name]:
                continue
        result.lines = _Search(pair, side, name, exact).lines(errors[side])
        problem = _describe(written, exact)
        return f"f and g agree in float64, but as written the {name} of {side.name} {problem}"
    return None


def _is_far_apart(pair: Pair, double: Sample, name: str) -> bool:
    if pair.native.odd(name).any():
        return True
    gap, size = floats.norm(pair.native.gap(name)), floats.norm(double.f[name])
    # A result that is zero in exact arithmetic has no value to lose.
    if not 2.0**-23 * gap < size < gap / LARGE:
        return False
    if not name.startswith(GRADIENT):
        return True
    largest = max(_rms(double.f[each]) for each in pair.gradients)
    return _rms(pair.native.gap(name)) > 2.0 ** (2 - floats.bits(pair.coarsest)) * largest


def _is_in_few_elements(written: Tensor, exact: Tensor) -> bool:
    """As when a sum is close to zero by chance, or a few elements tip over a threshold."""
    lost = floats.difference(written, exact).abs_() > LARGE * _rms(exact)
    return int(lost.sum()) < max(8, exact.numel() / 20)


def _sensitivities(pair: Pair, side: Rerunner, double: Sample) -> dict[str, float]:
    """How far each exact result moves if only the inputs and weights are rounded.

    No way of writing the function does better than that. Behind ReLUs, it is far for a gradient.
    """
    exact, bits = double.of(side), side.native_run.bits
    found = dict.fromkeys(exact, 0.0)
    for seed in range(3):
        with suppress(Failed):
            moved = pair.measure(side, torch.float64, adjust=nudging(bits, seed))
            for name in exact if floats.same_shapes(moved, exact) else ():
                distance = floats.norm(floats.difference(moved[name], exact[name]))
                found[name] = max(found[name], distance)
    return found


class _Search:
    """Finds the call whose rounding does the damage, by rounding only some calls in float64."""

    def __init__(self, pair: Pair, side: Rerunner, name: str, exact: Tensor) -> None:
        self._pair, self._side, self._name, self._exact = pair, side, name, exact
        self._dtypes: dict[Operation, torch.dtype] = {}

    def lines(self, error: float) -> list[Related]:
        side = self._side
        with suppress(Failed):  # The verdict stands without a line.
            side.values(None, observers=[self._note_dtype])
            suspects = list(self._dtypes)
            while len(suspects) > 1:
                half = len(suspects) // 2
                suspects = max(suspects[:half], suspects[half:], key=self._error)
            if suspects and self._error(suspects) >= error / 4:
                dtype = floats.name(self._dtypes[suspects[0]])
                label = f"in {side.name}, the digits are lost when this is rounded to {dtype}"
                return related(suspects[0][0], label)
            # The digits are lost inside one kernel, or a few at a time.
            if step := Steps(side, None).first_unmatched(Steps(side, torch.float64), LARGE / 2):
                return related(step.lines, f"in {side.name}, this is the first value that is off")
        return []

    def _note_dtype(self, call: Call, proceed: Proceed) -> Any:
        result = proceed(call)
        given = {private.storage(tensor) for tensor in call.tensors}
        for tensor in produced(call, result)[:1]:
            is_view = private.storage(tensor) in given and not call.written
            if floats.bits(tensor.dtype) < 53 and not is_view:
                self._dtypes[_operation(call)] = tensor.dtype
        return result

    def _error(self, rounded: Collection[Operation]) -> float:
        observe = partial(self._round, set(rounded))
        found = self._pair.measure(self._side, torch.float64, observers=[observe])[self._name]
        return _distance(found, self._exact) if found.shape == self._exact.shape else 0.0

    def _round(self, rounded: set[Operation], call: Call, proceed: Proceed) -> Any:
        result = proceed(call)
        operation = _operation(call)
        if operation not in rounded:
            return result
        if not call.written and any(result is tensor for tensor in call.tensors):
            result = result.clone()  # A cast returns its argument in float64.
        dtype = self._dtypes[operation]
        for tensor in filter(trees.is_float, produced(call, result)):
            _round_in_place(tensor, dtype)
            if tensor.requires_grad:
                tensor.register_hook(lambda grad: _round_in_place(grad.clone(), dtype))
        return result


def _operation(call: Call) -> Operation:
    """In float64, `half()` and the like arrive as `to`."""
    return user_and_library_lines(), "to" if call.name in optable.NARROWING_CASTS else call.op


def _round_in_place(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    with private.unobserved():
        values = trees.real(tensor.data)
        values.copy_(values.to(dtype.to_real()))
    return tensor


def _describe(written: Tensor, exact: Tensor) -> str:
    if (floats.oddities(written) == floats.oddities(exact)).all():
        return f"is off by {percent(_distance(written, exact) / floats.norm(exact))}"
    problem = "is finite" if floats.all_finite(written) else floats.non_finite(written)
    return f"{problem}: something overflows or underflows"


def _distance(found: Tensor, exact: Tensor) -> float:
    is_odd = (floats.oddities(found) != floats.oddities(exact)).any()
    return math.inf if is_odd else floats.norm(floats.difference(found, exact))


def _rms(tensor: Tensor) -> float:
    return floats.norm(tensor) / math.sqrt(tensor.numel() or 1)
