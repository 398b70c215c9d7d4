"""The verdict of `compare` when a function has to stay in the dtypes that it was written for."""

from __future__ import annotations

from dataclasses import replace

from torch import Tensor

from gradproof.numeric import floats
from gradproof.numeric.comparison import patterns
from gradproof.numeric.comparison.dithering import Dithering, Reading
from gradproof.numeric.comparison.pair import Pair, Verdict
from gradproof.numeric.errors import Inconclusive
from gradproof.numeric.rerun.rerunner import Rerunner
from gradproof.numeric.results import Comparison, percent
from gradproof.numeric.verification import custom_calls

_WORST_RESOLUTION = 0.05
_MOSTLY_NOISE = 0.25


def verdict(pair: Pair, reference: Rerunner | None, result: Comparison) -> Verdict:
    """`reference` is the side that can run in float64, if one can."""
    native = pair.native
    if reason := _non_finite(pair, result):
        return "different", reason
    before = native.largest_gap(list(native.f))
    if not before:
        pair.require_backwards()
        return "identical", f"the {pair.compared} are equal bit for bit"
    readings = Dithering(pair, reference).readings()
    if real := {name: r.where for name, r in readings.items() if r.where is not None}:
        return "different", _explain(pair, real, readings, result)
    pair.require_backwards()
    result.resolution = max(r.resolution for r in _telling(pair, readings).values())
    return "round-off", (
        f"the gap of {before:.1e} changes with the last digits of the inputs, as rounding does: "
        f"the {pair.compared} agree to within {percent(result.resolution)}"
    )


def _non_finite(pair: Pair, result: Comparison) -> str | None:
    for name, f in pair.native.f.items():
        g, odd = pair.native.g[name], pair.native.odd(name)
        if odd.any():
            result.differences = [patterns.difference(name, f, g, odd, None)]
            return f"{pair.introduce(name)} {patterns.non_finite(f, g)}"
        if f.isnan().any():
            raise Inconclusive(f"in both f and g, the {name} {floats.non_finite(f)}")
    return None


def _telling(pair: Pair, readings: dict[str, Reading]) -> dict[str, Reading]:
    """The readings that show agreement. Raises if one that matters doesn't."""
    faint = [name for name in pair.gradients if readings[name].noise > _MOSTLY_NOISE]
    faint = faint if len(faint) < len(pair.gradients) else []
    for name in faint:
        pair.notes.append(f"not compared: the {name}, which is zero but for rounding")
    telling = {name: reading for name, reading in readings.items() if name not in faint}
    for name, reading in telling.items():
        _require_agreement(pair, name, reading)
    return telling


def _require_agreement(pair: Pair, name: str, reading: Reading) -> None:
    as_given = floats.norm(pair.native.gap(name)) / (floats.norm(pair.native.f[name]) or 1.0)
    if reading.resolution > _WORST_RESOLUTION or reading.is_doubtful:
        pair.require_same_noise()
        raise Inconclusive(
            f"the {name} differs by {percent(as_given)}, and rounding or randomness moves it "
            "too much to tell why"
        )
    if as_given > 8 * (reading.usual_gap + reading.resolution):
        raise Inconclusive(
            f"the {name} differs by {percent(as_given)} at these very inputs, and by far less "
            "close by, as on a threshold"
        )


def _explain(
    pair: Pair, real: dict[str, Tensor], readings: dict[str, Reading], result: Comparison
) -> str:
    if not real.keys() <= pair.shared.keys():
        pair.require_same_noise()
    for name, where in real.items():
        f, g, factor = pair.native.f[name], pair.native.g[name], readings[name].factor
        pattern = (
            f"a constant factor: g is {factor:.5g} times f" if factor else patterns.place(where)
        )
        result.differences.append(patterns.difference(name, f, g, where, pattern))
    name = next(iter(real))
    if name in pair.shared:
        calls = [call for side in (pair.f, pair.g) for call in custom_calls.find(side, None)]
        if len(calls) == 1:
            result.lines = [replace(calls[0].lines[0], label="this call has a backward of its own")]
    return (
        f"{pair.introduce(name)} differs by {percent(readings[name].gap)}, whatever the last "
        "digits of the inputs, so this is not round-off"
    )
