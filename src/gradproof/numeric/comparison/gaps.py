"""Is a gap between two float64 results real, or is it float64's own rounding?

Rounding shrinks as precision rises, and changes whenever anything is rounded differently.
A real difference does neither.
"""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from typing import Literal

import torch
from torch import Tensor

from gradproof._torch import trees
from gradproof.numeric import floats
from gradproof.numeric.comparison.pair import Pair, Sample
from gradproof.numeric.errors import Inconclusive, quote
from gradproof.numeric.rerun.rerunner import GRADIENT, nudging

# stored: as large as the rounding of constants that were computed earlier in low precision.
Kind = Literal["rounding", "stored", "real", "unclear"]

_PROBE_BITS = (45, 50, 53)
_FLOAT32_TO_FLOAT64 = 2.0**-29


class Gaps:
    """Judges each output and gradient. It runs further experiments only when in doubt."""

    def __init__(self, pair: Pair, single: Sample, double: Sample) -> None:
        self.pair, self.single, self.double = pair, single, double
        self.where: dict[str, Tensor] = {}  # the elements that really differ
        sizes = {name: floats.typical(value) for name, value in double.f.items()}
        given = [floats.typical(trees.real(pair.f.tensors[key])) for key in pair.f.forced]
        slopes = [size for name, size in sizes.items() if name.startswith(GRADIENT)]
        # What a result that should be exactly zero is small beside.
        self._context = {False: min(given, default=1.0) or 1.0, True: max(slopes, default=0.0)}
        outputs = min(sizes[path] for path in pair.outputs)
        self._natural_slope = outputs / (max(given, default=1.0) or 1.0)

    def judge(self, name: str) -> Kind:
        gap = self.double.gap(name).abs()
        if not gap.any():
            return "rounding"
        size = torch.maximum(self.double.f[name].abs(), self.double.g[name].abs()).nan_to_num(0, 0)
        context = self._context[name.startswith(GRADIENT)]
        noise = _pool(self._error(self.single, name), size) * _FLOAT32_TO_FLOAT64
        noise += floats.EPSILON * (size + (context if name.startswith(GRADIENT) else 0))
        suspects = gap > 16 * noise
        negligible = 1e-6 * max(context, self._natural_slope * name.startswith(GRADIENT)) + 1e-13
        is_small = bool((gap <= 1e-4 * _pool(size, size) + negligible).all())
        if is_small and not suspects.any():
            return "rounding"

        wobbles = {bits: self._wobble(probe, name) for bits, probe in self._probes.items()}
        wobble = torch.stack(list(wobbles.values())).amax(0)
        steady = suspects & (wobble < gap / 64)
        real = suspects & (gap > 8 * _pool(wobble, size))
        if real.any() or self._mostly_steady(name, steady, suspects):
            self.where[name] = real | steady
            return self._real_or_stored(name, gap, size)
        if not is_small or (steady == suspects).all():
            return "unclear"
        expected = _pool(self._error(self._probes[45], name), size) / 256 * 4
        for bits, change in wobbles.items():
            expected += _pool(change, size) * min(1.0, 4 * 2.0 ** (bits - 53))
        allowed = 16 * noise + 4 * expected + 64 * floats.EPSILON * max(context, 1.0)
        return "rounding" if (gap <= allowed).all() else "unclear"

    def _mostly_steady(self, name: str, steady: Tensor, suspects: Tensor) -> bool:
        """A few elements that jump between runs must not hide a gap in the others."""
        count, total = int(steady.sum()), int(suspects.sum())
        gap = self.double.gap(name)
        in_float32_too = steady & ((self.single.gap(name) - gap).abs() < gap.abs() / 4)
        return count >= max(8, 0.9 * total) or int(in_float32_too.sum()) > total / 2

    def _real_or_stored(self, name: str, gap: Tensor, size: Tensor) -> Kind:
        """No precision can undo the rounding of a table or a merged weight made beforehand."""
        native = _pool(self._error(self.pair.native, name), size)
        bits = min(
            floats.bits(self.pair.f.native_run.coarsest),
            floats.bits(self.pair.g.native_run.coarsest),
        )
        if (
            gap > 64 * native + 2.0 ** (6 - min(bits, 24)) * _pool(size, size)
        ).any() or not self._jiggled:
            return "real"
        effect = _pool(torch.stack([self._wobble(s, name) for s in self._jiggled]).amax(0), size)
        upheaval = max(floats.largest(self._error(sample, name)) for sample in self._jiggled)
        where = self.where[name]
        ratio = float((gap / effect)[where].max())
        roundings = 8 if bits >= 24 else 2  # A 16-bit table is usually a finer one, rounded once.
        if ratio <= roundings:
            is_gentle = upheaval <= 0.05 * floats.largest(size) or floats.largest(gap) < 1e-6
            return "stored" if is_gentle else "unclear"
        is_slight = ratio <= 32 * roundings and bool((gap <= 4 * native)[where].all())
        if is_slight and not self.pair.native.gap(name).any():
            return "stored"  # The table holds just what the other function computes.
        return "unclear" if is_slight or ratio <= 3 * roundings else "real"

    def _error(self, sample: Sample, name: str) -> Tensor:
        f = floats.difference(sample.f[name], self.double.f[name]).abs_()
        return torch.maximum(f, floats.difference(sample.g[name], self.double.g[name]).abs_())

    def _wobble(self, sample: Sample, name: str) -> Tensor:
        return (sample.gap(name) - self.double.gap(name)).abs_()

    @cached_property
    def _probes(self) -> Mapping[int, Sample]:
        """The same computation, rounded differently: to fewer bits, from nudged inputs."""
        probes = {}
        for bits in _PROBE_BITS:
            try:
                probes[bits] = self.pair.sample(torch.float64, bits=bits, adjust=nudging(45, bits))
            except Exception as error:
                raise Inconclusive(
                    "there is a gap in float64, and rounding differently to test it raised "
                    + quote(error)
                ) from error
            if not self._fits(probes[bits]):
                raise Inconclusive("the shape of the output depends on rounding")
        return probes

    @cached_property
    def _jiggled(self) -> list[Sample]:
        """Results when stored constants are off by their rounding. Copies move together."""
        exact = {i for i, j in self.pair.shared.values() if i == j}

        def jiggle(original: Tensor, twin: Tensor, seed: int) -> None:
            if id(original) not in exact and floats.bits(original.dtype) < 53:
                floats.nudge(twin, floats.bits(original.dtype), seed)

        samples = []
        for seed in range(3):
            with suppress(Exception):
                adjust = lambda original, twin, seed=seed: jiggle(original, twin, seed)  # noqa: E731
                samples.append(self.pair.sample(torch.float64, adjust=adjust))
        return [sample for sample in samples if self._fits(sample)]

    def _fits(self, sample: Sample) -> bool:
        return floats.same_shapes(sample.f, self.double.f) and floats.same_shapes(
            sample.g, self.double.g
        )


def _pool(error: Tensor, size: Tensor) -> Tensor:
    """The largest error among comparable elements. One element's error may be 0 by chance."""
    is_outlier = size > 1e3 * floats.typical(size)
    ordinary = floats.largest(error.where(~is_outlier, 0))
    relative = floats.largest((error / size).where(is_outlier, 0))
    return (size * relative).where(is_outlier, 0).clamp_(min=ordinary)
