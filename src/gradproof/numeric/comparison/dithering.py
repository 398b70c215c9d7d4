"""Is a gap real, when one of the functions can't run in float64?

Both are run again and again, with other last digits in their inputs. Rounding changes each time,
and averages out; a real difference stays. A side that can run in float64 does, as the reference.
"""

from __future__ import annotations

import math
from contextlib import suppress
from dataclasses import dataclass

import torch
from torch import Tensor

from gradproof._torch import trees
from gradproof.numeric import floats
from gradproof.numeric.comparison.pair import Pair, Sample
from gradproof.numeric.errors import Failed, Inconclusive
from gradproof.numeric.rerun.copies import Adjust
from gradproof.numeric.rerun.rerunner import Rerunner

_ROUNDS = (8, 16, 48)  # the numbers of runs after which the evidence is weighed
# Rounding a constant leaves a gap that no dithering moves: up to 0.4% in bfloat16.
_LEAST_GAP, _LEAST_GAP_IN_BFLOAT16 = 2e-5, 0.0055


@dataclass(frozen=True)
class Reading:
    """The gap in one result. Sizes are relative to the norm of that result."""

    gap: float  # the part that stays
    noise: float  # the part that changes from run to run
    resolution: float  # a gap of this size would have shown
    where: Tensor | None  # the elements that really differ, if any do
    factor: float | None  # if g is f times one constant
    usual_gap: float  # between the two as written
    is_doubtful: bool  # the part that stays is too large for rounding, but not proved
    is_settled: bool  # more runs would not change the verdict


class Dithering:
    """Runs the experiment. `reference` is the side that can run in float64, if one can."""

    def __init__(self, pair: Pair, reference: Rerunner | None) -> None:
        self._pair, self._reference = pair, reference
        self._bits = min(pair.f.native_run.bits, pair.g.native_run.bits, 24)
        common = pair.f.tensors.keys() & pair.g.tensors.keys()
        self._movable = {*common, *pair.copies, *pair.copies.values()}
        self._tallies = {name: _Tally(pair, name) for name in pair.native.f}

    def readings(self) -> dict[str, Reading]:
        done = 0
        for count in _ROUNDS:
            for seed in range(done + 1, count + 1):
                with suppress(Failed):  # The dither has left a function's domain.
                    self._add(seed)
            done = count
            if next(iter(self._tallies.values())).count < count / 2:
                raise Inconclusive("f or g fails when the last digits of its inputs change")
            found = {name: tally.read(self._bits) for name, tally in self._tallies.items()}
            is_shown = any(r.is_settled and r.where is not None for r in found.values())
            if is_shown or all(reading.is_settled for reading in found.values()):
                break
        return found

    def _add(self, seed: int) -> None:
        pair, adjust = self._pair, self._dither(seed)
        native = best = pair.sample(None, adjust=adjust, dither=seed)
        if self._reference is not None:
            precise = pair.measure(self._reference, torch.float64, adjust=adjust, dither=seed)
            best = (
                Sample(precise, native.g)
                if self._reference is pair.f
                else Sample(native.f, precise)
            )
        if not all(floats.resemble(v, pair.native.f) for v in (native.f, native.g, best.f, best.g)):
            raise Failed("a result changes its shape, or stops being finite")
        for tally in self._tallies.values():
            tally.add(best, native)

    def _dither(self, seed: int) -> Adjust:
        def adjust(original: Tensor, copy: Tensor) -> None:
            is_dense = original.layout == torch.strided and not original.is_nested
            if id(original) in self._movable and trees.is_float(copy) and is_dense and copy.numel():
                trees.real(copy).copy_(_dithered(trees.real(original.detach()), seed))

        return adjust


def _dithered(x: Tensor, seed: int) -> Tensor:
    """Seeds come in opposite pairs. Ties, round numbers and the tensor's range are kept."""
    spread, low, high = floats.typical(x - x.nanmedian()), x.min(), x.max()
    found = x.clone(memory_format=torch.contiguous_format)
    for piece in found.view(-1).split(floats.PIECE):  # to save memory
        reach = floats.wide(piece).abs().nan_to_num_(0, 0).clamp_(max=2 * spread or math.inf)
        moved = piece + floats.scramble(piece, (seed + 1) // 2).mul_(reach).mul_((-1) ** seed / 32)
        piece.copy_(moved.clamp(low, high).where(piece.isfinite(), piece) if spread else moved)
    return found


class _Tally:
    """The mean and the spread of the gap in one result, element by element."""

    def __init__(self, pair: Pair, name: str) -> None:
        self._name = name
        self._f, self._g = pair.native.f[name], pair.native.g[name]
        self._is_exact = name in pair.exact
        self.count = 0
        self._native_norm = 0.0
        self._mean, self._squares, self._native_mean = (
            torch.zeros_like(self._f, dtype=torch.promote_types(self._f.dtype, self._g.dtype))
            for _ in range(3)
        )

    def add(self, best: Sample, native: Sample) -> None:
        self.count += 1
        native_gap = native.gap(self._name)
        self._native_norm += (floats.norm(native_gap) - self._native_norm) / self.count
        self._native_mean.lerp_(native_gap.to(self._mean.dtype), 1 / self.count)
        del native_gap
        gap = best.gap(self._name).to(self._mean.dtype)
        surprise = gap - self._mean
        self._mean.add_(surprise, alpha=1 / self.count)
        self._squares.addcmul_(surprise, gap.sub_(self._mean))

    def read(self, bits: int) -> Reading:
        size = max(floats.norm(self._f), floats.norm(self._g)) or 1.0
        gap = floats.norm(self._mean) / size
        noise = math.sqrt(max(float(self._squares.sum()), 0) / (self.count - 1)) / size
        error = noise / math.sqrt(self.count)
        # A kernel may truncate, or compute in less than its dtype. Its noise gives that away.
        least = max(_LEAST_GAP, min(max(4 * noise, 2.0 ** (1 - bits)), _LEAST_GAP_IN_BFLOAT16))
        # Whatever rounding does to the reference for good, it may do to the other side.
        own = floats.norm(self._native_mean - self._mean) / size
        limit = max(math.hypot(least, 4 * error), 2 * own, noise * (noise > 0.02))
        where = self._outliers(least)
        if gap > limit and self._is_there_as_given():
            where = self._mean.abs() > min(least * self._usual(), floats.largest(self._mean) / 2)
        resolution = max(least, gap + 3 * error)
        is_sure = gap > limit + 4 * error if where.any() else resolution < 1.6 * least
        factor = self._factor() if where.any() else None
        usual, is_doubtful = self._native_norm / size, gap > math.hypot(1.5 * least, 3 * error)
        found = where if where.any() else None
        return Reading(gap, noise, resolution, found, factor, usual, is_doubtful, is_sure)

    def _usual(self) -> float:
        return floats.norm(self._f) / math.sqrt(self._f.numel() or 1)

    def _outliers(self, least: float) -> Tensor:
        """A few elements that are far off barely move the norm."""
        if self._is_exact:  # Rounding may tip an integer over, but not in every run.
            return (self._mean.abs() >= 1) & (self._squares == 0) & (self._f != self._g)
        errors = (self._squares.clamp(min=0) / (self.count * (self.count - 1))).sqrt_()
        errors.clamp_(min=floats.norm(errors) / math.sqrt(errors.numel() or 1))
        allowed = self._f.abs().clamp_(min=self._usual()).mul_(3 * least).add_(errors, alpha=12)
        allowed += 2 * (self._native_mean - self._mean).abs()
        return (self._mean.abs() > allowed) & (
            floats.difference(self._f, self._g).abs() > allowed / 2
        )

    def _is_there_as_given(self) -> bool:
        """The functions may agree only on such inputs as they were given, like unit vectors."""
        mean, given = self._mean, floats.difference(self._f, self._g)
        is_hidden = mean.numel() < 8  # Rounding may cancel a gap in so few elements.
        return is_hidden or floats.project([(given, mean)])[0] > floats.norm(mean) ** 2 / 3

    def _factor(self) -> float | None:
        f, g = (value.where(value.abs() < 1e30, 0) for value in (self._f, self._g))
        factor = floats.project([(g, f)])[0] / (floats.norm(f) ** 2 or 1)
        is_factor = floats.norm(self._mean - (1 - factor) * f) < floats.norm(self._mean) / 4
        return factor if is_factor and f.numel() > 1 else None
