"""Stops recording the lines that a program repeats over and over between two backward passes.

A rollout runs one small network thousands of times, and its first rounds show all that the rest
would. A graph that keeps growing deeper, as an unrolled recurrence does, is recorded in full.
"""

from __future__ import annotations

from gradproof.source.sites import Site
from gradproof.trace.training import Leaf

MOST_USES = 128  # of one leaf
_MOST_RUNS = 8  # of one line, after that


class Repeats:
    """Counts, since the last backward pass."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.is_skipping = False
        self._deepest = 0
        self._uses: dict[Leaf, tuple[int, int]] = {}  # with the depth that was the greatest
        self._runs: dict[Site, int] = {}

    def used(self, leaf: Leaf, depth: int) -> None:
        """An operation took the leaf, and its result is `depth` operations into a graph."""
        if depth > self._deepest:
            self._deepest = depth
        uses, deepest = self._uses.get(leaf, (0, 0))
        uses = uses + 1 if deepest == self._deepest else 1
        self._uses[leaf] = uses, self._deepest
        self.is_skipping |= uses > MOST_USES

    def skips(self, site: Site) -> bool:
        runs = self._runs[site] = self._runs.get(site, 0) + 1
        return runs > _MOST_RUNS
