"""What is sampled over a guarded run."""

from __future__ import annotations

from typing import NamedTuple

from gradproof.trace.training import Leaf


class Sizes(NamedTuple):
    """Norms at one step: of a leaf's gradient, and of a sample of its update and of itself."""

    gradient: float | None
    change: float | None
    weight: float | None


class Samples(dict[int, dict[Leaf, Sizes]]):
    """By step."""
