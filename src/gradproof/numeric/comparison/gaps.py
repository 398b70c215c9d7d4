"""Is a gap between two float64 results real, or is it float64's own rounding?

Rounding shrinks as precision rises, and changes whenever anything is rounded differently.
A real difference does neither.
"""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Literal

import torch
from torch import Tensor

from gradproof._torch import trees
from gradproof.numeric import floats
from gradproof.numeric.comparison.pair import Pair, Sample
from gradproof.numeric.errors import Failed, Inconclusive
from gradproof.numeric.rerun.rerunner import GRADIENT, nudging

# stored: as large as the rounding of constants that were computed earlier in low precision.
Kind = Literal["rounding", "stored", "real", "unclear"]

_PROBE_BITS = (45, 50, 53)
_FLOAT32_TO_FLOAT64 = 2.0**-29


@dataclass
class _Wobble:
    """How the gap in one result changes when the computation is rounded in other ways."""

    is_steady: Tensor  # where it barely changes
    largest: Tensor  # among comparable elements
    expected: Tensor  # the gap that float64's own rounding would leave, to judge by that


class Gaps:
    """Judges each output and gradient. It runs further experiments only when in doubt."""

    def __init__(self, pair: Pair, single: Sample, double: Sample) -> None:
        self.pair, self.single, self.double = pair, single, double
        self.where: dict[str, Tensor] = {}  # the elements that really differ
        self._outliers: dict[str, Tensor | None] = {}
        sizes = {name: floats.typical(value) for name, value in double.f.items()}
        given = [floats.typical(trees.real(pair.f.tensors[key])) for key in pair.f.forced]
        # What an output, or a gradient, that should be exactly zero is small beside.
        self._usual_input = min(given, default=1.0) or 1.0
        self._usual_slope = max((sizes[name] for name in pair.gradients), default=0.0)
        outputs = min((sizes[path] for path in pair.outputs), default=0.0)
        self._natural_slope = outputs / (max(given, default=1.0) or 1.0)

    def judge(self, name: str) -> Kind:
        if not self.double.gap(name).any():
            return "rounding"
        suspects, is_small = self._suspects(name), self._is_small(name)
        if is_small and not suspects.any():
            return "rounding"
        wobble, gap = self._wobbles[name], self.double.gap(name).abs_()
        steady = suspects & wobble.is_steady
        real = suspects & (gap > 8 * wobble.largest)
        if real.any() or self._mostly_steady(name, steady, suspects):
            self.where[name] = real | steady
            return self._real_or_stored(name, gap)
        if not is_small or (steady == suspects).all():
            return "unclear"
        allowed = self._noise(name).mul_(16).add_(wobble.expected, alpha=4)
        allowed += 64 * floats.EPSILON * max(self._context(name), 1.0)
        return "rounding" if (gap <= allowed).all() else "unclear"

    def _context(self, name: str) -> float:
        return self._usual_slope if name.startswith(GRADIENT) else self._usual_input

    def _size(self, name: str) -> Tensor:
        f, g = self.double.f[name].abs().double(), self.double.g[name].abs()
        return torch.maximum(f, g, out=f).nan_to_num_(0, 0)

    def _noise(self, name: str) -> Tensor:
        """Float32's rounding, scaled down to float64's."""
        scaled = self._pool(self._error(self.single, name), name) * _FLOAT32_TO_FLOAT64
        least = self._usual_slope if name.startswith(GRADIENT) else 0
        return self._size(name).add_(least).mul_(floats.EPSILON).add_(scaled)

    def _suspects(self, name: str) -> Tensor:
        return self._noise(name).mul_(16) < self.double.gap(name).abs_()

    def _is_small(self, name: str) -> bool:
        negligible = max(self._context(name), self._natural_slope * name.startswith(GRADIENT))
        limit = 1e-4 * self._pool(self._size(name), name) + 1e-6 * negligible + 1e-13
        return bool((self.double.gap(name).abs_() <= limit).all())

    def _mostly_steady(self, name: str, steady: Tensor, suspects: Tensor) -> bool:
        """A few elements that jump between runs must not hide a gap in the others."""
        count, total = int(steady.sum()), int(suspects.sum())
        gap = self.double.gap(name)
        in_float32_too = steady & ((self.single.gap(name) - gap).abs_() < gap.abs_().div_(4))
        return count >= max(8, 0.9 * total) or int(in_float32_too.sum()) > total / 2

    def _real_or_stored(self, name: str, gap: Tensor) -> Kind:
        """No precision can undo the rounding of a table or a merged weight made beforehand."""
        native = self._pool(self._error(self.pair.native, name), name)
        bits = min(floats.bits(side.native_run.coarsest) for side in (self.pair.f, self.pair.g))
        limit = 64 * native + 2.0 ** (6 - min(bits, 24)) * self._pool(self._size(name), name)
        if (gap > limit).any() or not self._jiggled:
            return "real"
        return self._beside_stored_rounding(name, gap, native, bits)

    def _beside_stored_rounding(self, name: str, gap: Tensor, native: Tensor, bits: int) -> Kind:
        (effect, upheaval), elsewhere = self._jiggled[name], ~self.where[name]
        ratio = float((gap / effect).masked_fill_(elsewhere, 0).max())
        roundings = 8 if bits >= 24 else 2  # A 16-bit table is usually a finer one, rounded once.
        if ratio <= roundings:
            is_gentle = upheaval <= 0.05 * floats.largest(self._size(name))
            return "stored" if is_gentle or floats.largest(gap) < 1e-6 else "unclear"
        is_slight = ratio <= 32 * roundings and bool(((gap <= 4 * native) | elsewhere).all())
        if is_slight and not self.pair.native.gap(name).any():
            return "stored"  # The table holds just what the other function computes.
        return "unclear" if is_slight or ratio <= 3 * roundings else "real"

    def _error(self, sample: Sample, name: str) -> Tensor:
        f = floats.difference(sample.f[name], self.double.f[name]).abs_().double()
        return torch.maximum(
            f, floats.difference(sample.g[name], self.double.g[name]).abs_(), out=f
        )

    def _change(self, sample: Sample, name: str) -> Tensor:
        return sample.gap(name).sub_(self.double.gap(name)).abs_()

    @cached_property
    def _wobbles(self) -> dict[str, _Wobble]:
        """The same computation, rounded differently: to fewer bits, from nudged inputs."""
        found: dict[str, _Wobble] = {}
        for bits in _PROBE_BITS:
            probe = self._probe(bits)
            for name in self.double.f:
                found[name] = self._wobble(probe, name, bits, found.get(name))
                del probe.f[name], probe.g[name]  # Each is as large as the result.
        return found

    def _wobble(self, probe: Sample, name: str, bits: int, before: _Wobble | None) -> _Wobble:
        change = self._change(probe, name)
        largest = self._pool(change, name)
        is_steady = change.mul_(64) < self.double.gap(name).abs_()
        del change
        expected = largest * min(1, 2.0 ** (bits - 51))
        if before is None:
            expected = expected + self._pool(self._error(probe, name), name) / 64
            return _Wobble(is_steady, largest, expected)
        largest = torch.maximum(largest, before.largest)
        return _Wobble(is_steady & before.is_steady, largest, expected + before.expected)

    def _probe(self, bits: int) -> Sample:
        try:
            probe = self.pair.sample(torch.float64, bits=bits, adjust=nudging(45, bits))
        except Failed as error:
            raise Inconclusive(
                f"there is a gap in float64, and rounding differently to test it raised {error}"
            ) from None
        if not self._fits(probe):
            raise Inconclusive("the shape of the output depends on rounding")
        return probe

    @cached_property
    def _jiggled(self) -> dict[str, tuple[Tensor, float]]:
        """With stored constants off by their rounding: how far each gap moves, and each result."""
        exact = {i for i, j in self.pair.shared.values() if i == j}

        def jiggle(original: Tensor, copy: Tensor, seed: int) -> None:
            if id(original) not in exact and floats.bits(original.dtype) < 53:
                floats.nudge(copy, floats.bits(original.dtype), seed)  # Copies move together.

        found: dict[str, tuple[Tensor, float]] = {}
        for seed in range(3):
            with suppress(Failed):
                sample = self.pair.sample(torch.float64, adjust=partial(jiggle, seed=seed))
                for name in self.double.f if self._fits(sample) else ():
                    effect = self._pool(self._change(sample, name), name)
                    upheaval = floats.largest(self._error(sample, name))
                    before = found.get(name, (effect, upheaval))
                    found[name] = torch.maximum(effect, before[0]), max(upheaval, before[1])
                del sample
        return found

    def _fits(self, sample: Sample) -> bool:
        return all(map(floats.same_shapes, (sample.f, sample.g), (self.double.f, self.double.g)))

    def _pool(self, error: Tensor, name: str) -> Tensor:
        """The largest error among comparable elements. One element's error may be 0 by chance."""
        if name not in self._outliers:
            size = self._size(name)
            found = size > 1e3 * floats.typical(size)
            self._outliers[name] = found if found.any() else None
        if (is_outlier := self._outliers[name]) is None:
            return error.new_tensor(floats.largest(error), dtype=torch.float64)
        size = self._size(name)
        ordinary = floats.largest(error.where(~is_outlier, 0))
        relative = floats.largest((error / size).masked_fill_(~is_outlier, 0))
        return size.mul_(relative).masked_fill_(~is_outlier, 0).clamp_(min=ordinary)
