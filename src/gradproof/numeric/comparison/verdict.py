"""`compare`: is the difference between two functions round-off, or a bug?"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from gradproof.numeric import floats
from gradproof.numeric.comparison import as_written, locate_difference, mismatches
from gradproof.numeric.comparison.in_float64 import Float64Comparer, precise_results
from gradproof.numeric.comparison.pair import Pair, Sample, Verdict
from gradproof.numeric.errors import Inconclusive, NoFloat64, their_errors_as_raised
from gradproof.numeric.rerun.rerunner import Rerunner, Values
from gradproof.numeric.results import Comparison


def compare(f: Callable[..., Any], g: Callable[..., Any], *inputs: Any) -> Comparison:
    """Do `f(*inputs)` and `g(*inputs)` compute the same, and leave the same behind?

    That covers outputs, gradients, `.grad`s that they fill and tensors that they change. Both run
    as written and again in float64. Round-off collapses as precision rises; a real difference
    stays, however small it is. Rounding that takes a tenth of a result is `unstable`. Kernels,
    compiled code and code that branches on the dtype are judged at their own precision.

    >>> import torch
    >>> x = torch.linspace(1, 2, 50)
    >>> compare(lambda x: x, lambda x: (x + 1e5) - 1e5, x).verdict
    'round-off'
    >>> compare(lambda x: x, lambda x: (x + 1e8) - 1e8, x).verdict
    'unstable'
    >>> compare(lambda x: x, lambda x: x + 1e-9, x).verdict
    'different'
    """
    result = Comparison("inconclusive", "")
    try:
        with their_errors_as_raised():
            sides = (
                Rerunner("f", f, inputs, with_grads=True),
                Rerunner("g", g, inputs, with_grads=True),
            )
            pair = Pair(*sides)
            result.notes = pair.notes
            result.verdict, result.reason = _verdict(pair, result)
            if result.verdict == "different":
                locate_difference.add_first_difference(pair, result)
    except Inconclusive as reason:
        result.reason = str(reason)
    return result


def _verdict(pair: Pair, result: Comparison) -> Verdict:
    if mismatch := mismatches.find(pair):
        result.lines = locate_difference.broadcasts(pair)
        return "different", mismatch
    if not pair.native.f:
        if any(isinstance(value, mismatches.PLAIN) for value in pair.forms["f"].others.values()):
            return "identical", "the outputs are equal"
        raise Inconclusive("f and g return no numbers, and change nothing that both use")
    pair.record(_precision_as_written(pair), pair.native, result)
    return _at_the_best_precision(pair, result)


def _precision_as_written(pair: Pair) -> str:
    given = {t.dtype.to_real() for side in (pair.f, pair.g) for t in side.tensors.values()}
    return floats.name(pair.coarsest) if pair.coarsest in given else "as written"


def _at_the_best_precision(pair: Pair, result: Comparison) -> Verdict:
    precise: dict[str, Values] = {}
    for side in (pair.f, pair.g):
        try:
            precise[side.name] = precise_results(pair, side)
        except NoFloat64 as reason:
            pair.notes.append(f"judged at its own precision, since {reason}")
    if len(precise) == 2:
        return _in_float64(pair, Sample(**precise), result)
    reference = next((side for side in (pair.f, pair.g) if side.name in precise), None)
    precise.clear()
    return as_written.verdict(pair, reference, result)


def _in_float64(pair: Pair, double: Sample, result: Comparison) -> Verdict:
    comparer = Float64Comparer(pair, double, result)
    plain = [side for side in (pair.f, pair.g) if not side.native_run.exports]
    if len(plain) == 2:
        return comparer.verdict()
    # NumPy code may take float64 and compute in less, so a gap counts only if it shows as written.
    verdict = None
    with suppress(Inconclusive):
        verdict = comparer.verdict()
    if verdict and verdict[0] != "different":
        return verdict
    second = replace(result, differences=[], lines=[])
    own = as_written.verdict(pair, plain[0] if plain else None, second)
    if verdict and own[0] == "different":
        return verdict
    vars(result).update(vars(second))
    pair.notes.append("judged as written, since NumPy code may compute in less than float64")
    return own
