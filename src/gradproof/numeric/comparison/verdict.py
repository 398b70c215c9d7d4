"""`compare`: is the difference between two functions round-off, or a bug?"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gradproof.numeric import floats
from gradproof.numeric.comparison import locate_difference, patterns
from gradproof.numeric.comparison.gaps import Gaps
from gradproof.numeric.comparison.pair import Pair, Sample
from gradproof.numeric.errors import Inconclusive, quote
from gradproof.numeric.rerun.fidelity import require_faithful, require_repeatable
from gradproof.numeric.rerun.rerunner import Rerunner, Values
from gradproof.numeric.results import Comparison, Difference
from gradproof.report import wording


def compare(f: Callable[..., Any], g: Callable[..., Any], *inputs: Any) -> Comparison:
    """Do `f(*inputs)` and `g(*inputs)` compute the same outputs and gradients?

    Both run as written and again in float64. Round-off collapses as precision rises; a real
    difference stays, however small it is.

    >>> x = torch.linspace(1, 2, 50)
    >>> compare(lambda x: x, lambda x: (x + 1e5) - 1e5, x).verdict
    'round-off'
    >>> compare(lambda x: x, lambda x: x + 1e-9, x).verdict
    'different'
    """
    result = Comparison("inconclusive", "")
    try:
        pair = Pair(Rerunner("f", f, inputs), Rerunner("g", g, inputs))
        result.notes = pair.notes
        result.verdict, result.reason = _Comparer(pair, result).verdict()
    except Inconclusive as reason:
        result.reason = str(reason)
    return result


class _Comparer:
    """Works out the verdict, and fills in the evidence on the way."""

    def __init__(self, pair: Pair, result: Comparison) -> None:
        self.pair, self.result = pair, result
        self.sides = (pair.f, pair.g)
        self.coarsest = min((side.native_run.coarsest for side in self.sides), key=floats.bits)
        given = {tensor.dtype.to_real() for side in self.sides for tensor in side.tensors.values()}
        self.as_written = floats.name(self.coarsest) if self.coarsest in given else "as written"

    def verdict(self) -> tuple[Any, str]:
        pair, native = self.pair, self.pair.native
        if mismatch := self._mismatch():
            for side in self.sides:
                self._require_same_form(side)
            self.result.lines = locate_difference.broadcasts(pair)
            return "different", mismatch
        if not native.f:
            raise Inconclusive("f and g return no numbers to compare")
        self._record(self.as_written, native)
        single = self._climb(torch.float32) if floats.bits(self.coarsest) < 24 else native
        double = self._climb(torch.float64)
        for side, fine in zip(self.sides, (double.f, double.g), strict=True):
            self._require_faithful(side, fine)
        self._rank(double)

        gaps = Gaps(pair, single, double)
        kinds = {name: gaps.judge(name) for name in double.f}
        for name in double.f:
            odd = floats.oddities(double.f[name]) != floats.oddities(double.g[name])
            if (
                odd.any()
                and (floats.oddities(native.f[name]) != floats.oddities(native.g[name])).any()
            ):
                kinds[name], gaps.where[name] = "real", odd
        if "real" in kinds.values() or double.largest_gap(list(double.f)):
            for side, values in zip(self.sides, (double.f, double.g), strict=True):
                require_repeatable(side, {path: values[path] for path in pair.outputs})
        if real := [name for name, kind in kinds.items() if kind == "real"]:
            return "different", self._explain(double, {name: gaps.where[name] for name in real})
        self._require_defined(double)
        if unclear := [name for name, kind in kinds.items() if kind == "unclear"]:
            gap = double.largest_gap(unclear[:1])
            raise Inconclusive(
                f"in float64 the {unclear[0]} still differs by {gap:.1e}, "
                "and rounding could be the cause: either the computation is too ill-conditioned "
                "even for float64, or it uses constants that were rounded beforehand"
            )
        return self._agreement(double, "stored" in kinds.values())

    def _climb(self, dtype: torch.dtype) -> Sample:
        name, found = floats.name(dtype), []
        for side, native in zip(self.sides, (self.pair.native.f, self.pair.native.g), strict=True):
            try:
                found.append(self.pair.measure(side, dtype))
            except Exception as error:
                gap = self.pair.native.largest_gap(list(native))
                seen = f"differ by {gap:.1e}" if gap else "agree bit for bit"
                self.result.notes.insert(0, f"as written, they {seen}")
                raise Inconclusive(f"{side.name} can't run in {name}: {quote(error)}") from error
            if not floats.same_shapes(found[-1], native):
                raise Inconclusive(f"the output of {side.name} has another shape in {name}")
        sample = Sample(*found)
        self._record(name, sample)
        return sample

    def _require_faithful(self, side: Rerunner, precise: Values) -> None:
        written = self.pair.runs[side.name].values
        require_faithful(side, written, {path: precise[path] for path in written})
        if side.native_run.reads_dtype:  # It may have one backward for float32, and another.
            native = self.pair.native.f if side is self.pair.f else self.pair.native.g
            require_faithful(side, native, precise, functools.partial(self.pair.measure, side))

    def _record(self, precision: str, sample: Sample) -> None:
        self.result.gaps[precision] = sample.largest_gap(self.pair.outputs)
        if self.pair.shared:
            self.result.gradient_gaps[precision] = sample.largest_gap(list(self.pair.shared))

    def _rank(self, double: Sample) -> None:
        """The more accurate function is the one closer to its own float64 result."""
        native, outputs = self.pair.native, self.pair.outputs
        names = outputs if native.largest_gap(outputs) else list(native.f)
        errors = {
            side: max(_error(coarse[name], fine[name]) for name in names)
            for side, coarse, fine in (("f", native.f, double.f), ("g", native.g, double.g))
        }
        self.result.errors = errors
        if max(errors.values()) > 1.25 * min(errors.values()):
            self.result.more_accurate = min(errors, key=errors.__getitem__)

    def _mismatch(self) -> str | None:
        f, g = self.pair.runs["f"], self.pair.runs["g"]
        if f.values.keys() != g.values.keys() or f.others.keys() != g.others.keys():
            a, b = (
                wording.some([*run.values, *(f"{p} = {v!r:.40}" for p, v in run.others.items())], 6)
                or "nothing"
                for run in (f, g)
            )
            return f"the outputs differ in structure: f gives {a}; g gives {b}"
        for path, value in f.values.items():
            if value.shape != g.values[path].shape:
                a, b = (str(tuple(run.values[path].shape)) for run in (f, g))
                if value.ndim == 2 and value.T.shape == g.values[path].shape:
                    is_transpose = torch.allclose(value.T, g.values[path], rtol=1e-3, atol=1e-5)
                    self.result.notes += ["g is the transpose of f"] * is_transpose
                return f"the {path} differs in shape: {a} from f, {b} from g"
            if f.outputs[path].dtype != g.outputs[path].dtype and path not in f.numbers | g.numbers:
                a, b = (floats.name(run.outputs[path].dtype) for run in (f, g))
                self.result.notes.append(f"the {path} is {a} from f and {b} from g")
        for path, other in f.others.items():
            if isinstance(other, str | bytes | None) and other != g.others[path]:
                return f"the {path} is {other!r:.80} from f and {g.others[path]!r:.80} from g"
        return None

    def _require_same_form(self, side: Rerunner) -> None:
        """A shape that depends on the values, as after a threshold, may differ through rounding."""
        try:
            precise = side.values()
        except Exception:
            return
        if not floats.same_shapes(precise, self.pair.runs[side.name].values):
            raise Inconclusive(f"the output of {side.name} has another shape in float64")

    def _require_defined(self, double: Sample) -> None:
        """NaN equals nothing, not even NaN, and an overflow is more than round-off."""
        for name, why in self.pair.broken.items():
            raise Inconclusive(f"the outputs agree, but the backward of {name} raised {why}")
        native = self.pair.native
        for name, value in double.f.items():
            if (floats.oddities(value) != floats.oddities(double.g[name])).any():
                raise Inconclusive(f"only in float64, the {name} of f or g is non-finite")
            if value.isnan().any():
                raise Inconclusive(f"in both f and g, the {name} {floats.non_finite(value)}")
            for side, values in (("f", native.f), ("g", native.g)):
                if (floats.oddities(values[name]) != floats.oddities(value)).any():
                    is_finite = floats.all_finite(values[name])
                    problem = "is finite" if is_finite else floats.non_finite(values[name])
                    raise Inconclusive(
                        f"f and g agree in float64, but as written the {name} of {side} {problem}: "
                        "something overflows or underflows"
                    )
            if not floats.all_finite(value):
                self.result.notes.append(f"in both, the {name} {floats.non_finite(value)}")

    def _explain(self, double: Sample, real: dict[str, Tensor]) -> str:
        pair, result = self.pair, self.result
        in_outputs = any(name in pair.outputs for name in real)
        draws = [pair.runs[side.name].kernels.draws for side in self.sides]
        if in_outputs and all(draws) and draws[0] != draws[1]:
            raise Inconclusive(
                "f and g draw their random numbers differently, so one seed gives them different "
                "noise. Pass the noise in as an input, or switch it off with eval()"
            )
        result.differences = [
            _difference(name, double.f[name], double.g[name], where, described=place < 3)
            for place, (name, where) in enumerate(real.items())
        ]
        result.lines = (
            locate_difference.broadcasts(pair) if in_outputs else locate_difference.cuts(pair)
        )
        if not in_outputs and not result.lines:
            result.lines = locate_difference.broadcasts(pair, repair=False)
        name = next(iter(real))
        lead = "" if in_outputs else "the outputs agree, but "
        if (floats.oddities(double.f[name]) != floats.oddities(double.g[name])).any():
            sides = (("f", double.f[name]), ("g", double.g[name]))
            said = [f"{floats.non_finite(v)} in {s}" for s, v in sides if not floats.all_finite(v)]
            return f"{lead}the {name} {', and '.join(said)}"
        gap = double.largest_gap([name])
        return f"{lead}the {name} differs by {gap:.1e} even in float64, so this is not round-off"

    def _agreement(self, double: Sample, is_stored: bool) -> tuple[Any, str]:
        names = list(double.f)
        what = "outputs and gradients" if self.pair.shared else "outputs"
        before, after = self.pair.native.largest_gap(names), double.largest_gap(names)
        if not before:
            return "identical", f"the {what} are equal bit for bit, and agree in float64 too"
        if is_stored:
            return "round-off", (
                f"the gap of {before:.1e} comes down to {after:.1e} in float64, which is the "
                "rounding of constants or weights that were computed beforehand"
            )
        if self.coarsest == torch.float64 or after > before / 16:
            return (
                "round-off",
                f"the gap of {before:.1e} is float64's rounding: it grows with fewer bits",
            )
        return "round-off", f"the gap of {before:.1e} collapses to {after:.2g} in float64"


def _error(coarse: Tensor, fine: Tensor) -> float:
    overflows = (coarse.isfinite() != fine.isfinite()).any()
    return torch.inf if overflows else floats.largest(floats.difference(coarse, fine))


def _difference(name: str, f: Tensor, g: Tensor, where: Tensor, *, described: bool) -> Difference:
    gap = (f - g).abs().nan_to_num(torch.inf, torch.inf).where(where, 0)
    index = tuple(map(int, torch.unravel_index(gap.argmax(), gap.shape))) if gap.ndim else ()
    pattern = patterns.describe(f, g, where) if described else None
    share = float(where.sum()) / where.numel()
    return Difference(name, index, float(f[index]), float(g[index]), share, pattern, gap.cpu())
