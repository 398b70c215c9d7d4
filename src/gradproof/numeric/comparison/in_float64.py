"""The verdict of `compare` for two functions that can both run in float64."""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from gradproof.numeric import floats
from gradproof.numeric.comparison import instability, locate_difference, patterns
from gradproof.numeric.comparison.gaps import Gaps, Kind
from gradproof.numeric.comparison.pair import Pair, Sample, Verdict
from gradproof.numeric.errors import Failed, Inconclusive, NoFloat64
from gradproof.numeric.rerun.fidelity import require_faithful, require_repeatable
from gradproof.numeric.rerun.rerunner import Rerunner, Values
from gradproof.numeric.results import Comparison

_MOST_DESCRIBED = 3


def precise_results(pair: Pair, side: Rerunner) -> Values:
    """Its results in float64. Raises `NoFloat64` if those can't speak for it."""
    if side.native_run.is_compiled:
        raise NoFloat64(f"{side.name} is compiled")
    precise, native = _climb(pair, side, torch.float64), pair.native.of(side)
    # Code that reads the dtype may have one backward for float32, and another for float64.
    backward = side.native_run.reads_dtype
    names = [name for name in native if backward or name not in pair.shared]
    rerun = functools.partial(pair.measure, side, backward=backward)
    require_faithful(side, {n: native[n] for n in names}, {n: precise[n] for n in names}, rerun)
    return precise


def _climb(pair: Pair, side: Rerunner, dtype: torch.dtype) -> Values:
    try:
        found = pair.measure(side, dtype)
    except Failed as error:
        raise NoFloat64(f"{side.name} can't run in {floats.name(dtype)}: {error}") from None
    if not floats.same_shapes(found, pair.native.of(side)):
        raise Inconclusive(f"the output of {side.name} has another shape in {floats.name(dtype)}")
    return found


class Float64Comparer:
    """Works out the verdict, and fills in the evidence on the way."""

    def __init__(self, pair: Pair, double: Sample, result: Comparison) -> None:
        self.pair, self.double, self.result = pair, double, result

    def verdict(self) -> Verdict:
        pair, double, single = self.pair, self.double, self._in_float32()
        pair.record("float64", double, self.result)
        self._rank()
        kinds, where = self._judge(single)
        if "real" in kinds.values() or double.largest_gap(list(double.f)):
            self._require_repeatable()
        if real := {name: where[name] for name, kind in kinds.items() if kind == "real"}:
            return "different", self._explain(real)
        pair.require_backwards()
        for name in double.f:
            self._require_defined(name)
        if unclear := next((name for name, kind in kinds.items() if kind == "unclear"), None):
            raise Inconclusive(
                f"in float64 the {unclear} still differs by {double.largest_gap([unclear]):.1e}, "
                "and rounding could be the cause: either the computation is too ill-conditioned "
                "even for float64, or it uses constants that were rounded beforehand"
            )
        if reason := instability.explain(pair, double, self.result):
            return "unstable", reason
        return self._agreement("stored" in kinds.values())

    def _in_float32(self) -> Sample:
        pair = self.pair
        if floats.bits(pair.coarsest) >= 24:
            return pair.native
        single = Sample(*(_climb(pair, side, torch.float32) for side in (pair.f, pair.g)))
        pair.record("float32", single, self.result)
        return single

    def _judge(self, single: Sample) -> tuple[dict[str, Kind], dict[str, Tensor]]:
        gaps = Gaps(self.pair, single, self.double)
        kinds = {name: gaps.judge(name) for name in self.double.f}
        for name in self.double.f:
            if (odd := self.double.odd(name)).any() and self.pair.native.odd(name).any():
                kinds[name], gaps.where[name] = "real", odd
        return kinds, gaps.where

    def _require_repeatable(self) -> None:
        for side in (self.pair.f, self.pair.g):
            first = {n: v for n, v in self.double.of(side).items() if n not in self.pair.shared}
            require_repeatable(side, first, self.pair.measure(side, torch.float64, backward=False))

    def _rank(self) -> None:
        """The more accurate function is the one closer to its own float64 result."""
        native, double, outputs = self.pair.native, self.double, self.pair.outputs
        names = outputs if native.largest_gap(outputs) else list(native.f)
        errors = {
            side.name: max(_error(native.of(side)[name], double.of(side)[name]) for name in names)
            for side in (self.pair.f, self.pair.g)
        }
        self.result.errors = errors
        if max(errors.values()) > 1.25 * min(errors.values()):
            self.result.more_accurate = min(errors, key=errors.__getitem__)

    def _require_defined(self, name: str) -> None:
        """NaN equals nothing, not even NaN, and an overflow is more than round-off."""
        value = self.double.f[name]
        if self.double.odd(name).any():
            raise Inconclusive(f"only in float64, the {name} of f or g is non-finite")
        if value.isnan().any():
            raise Inconclusive(f"in both f and g, the {name} {floats.non_finite(value)}")
        written = self.pair.native.f[name]
        is_off = (floats.oddities(written) != floats.oddities(value)).any()
        if is_off and not self.pair.native.odd(name).any():  # If only one is, it is unstable.
            problem = "is finite" if floats.all_finite(written) else floats.non_finite(written)
            raise Inconclusive(
                f"f and g agree in float64, but as written the {name} of both {problem}: "
                "something overflows or underflows"
            )
        if not floats.all_finite(value):
            self.result.notes.append(f"in both, the {name} {floats.non_finite(value)}")

    def _explain(self, real: dict[str, Tensor]) -> str:
        pair, result, double = self.pair, self.result, self.double
        in_outputs, name = any(name in pair.outputs for name in real), next(iter(real))
        if not real.keys() <= pair.shared.keys():
            pair.require_same_noise()
        if in_outputs:
            result.lines = locate_difference.broadcasts(pair)
        else:
            cuts = locate_difference.cuts(pair) if name in pair.shared else []
            result.lines = cuts or locate_difference.broadcasts(pair, repair=False)
        for place, (each, where) in enumerate(real.items()):
            f, g = double.f[each], double.g[each]
            pattern = patterns.describe(f, g, where) if place < _MOST_DESCRIBED else None
            result.differences.append(patterns.difference(each, f, g, where, pattern))
        if double.odd(name).any():
            return f"{pair.introduce(name)} {patterns.non_finite(double.f[name], double.g[name])}"
        gap = double.largest_gap([name])
        return (
            f"{pair.introduce(name)} differs by {gap:.1e} even in float64, so this is not round-off"
        )

    def _agreement(self, is_stored: bool) -> Verdict:
        names = list(self.double.f)
        before, after = self.pair.native.largest_gap(names), self.double.largest_gap(names)
        if not before:
            return (
                "identical",
                f"the {self.pair.compared} are equal bit for bit, and agree in float64 too",
            )
        if is_stored:
            return "round-off", (
                f"the gap of {before:.1e} comes down to {after:.1e} in float64, which is the "
                "rounding of constants or weights that were computed beforehand"
            )
        if self.pair.coarsest == torch.float64 or after > before / 16:
            reason = f"the gap of {before:.1e} is float64's rounding: it grows with fewer bits"
            return "round-off", reason
        return "round-off", f"the gap of {before:.1e} collapses to {after:.2g} in float64"


def _error(coarse: Tensor, fine: Tensor) -> float:
    overflows = (coarse.isfinite() != fine.isfinite()).any()
    return torch.inf if overflows else floats.largest(floats.difference(coarse, fine))
