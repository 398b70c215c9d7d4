"""A logarithmic scale, for sizes that differ by powers of ten."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Scale:
    """From 10**low to 10**high."""

    low: int
    high: int

    @classmethod
    def over(cls, rows: Iterable[Sequence[float | None]], widest: int = 10) -> Scale | None:
        powers = [math.log10(n) for row in rows for n in row if n and 0 < n < math.inf]
        if not powers:
            return None
        high = math.ceil(max(powers))
        # Noise must not look like a pattern, nor one vanishing layer flatten all the others.
        return cls(max(min(math.floor(min(powers)), high - 2), high - widest), high)

    def fraction(self, size: float) -> float:
        """From 0 at the low end and below it, to 1 at the high end."""
        power = math.log10(size) if size > 0 else self.low
        return min(max((power - self.low) / (self.high - self.low), 0), 1)
