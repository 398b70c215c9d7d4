"""What the predictions were seen to depend on, as a report holds it."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass(frozen=True)
class DependenceMap:
    """`cells[i][j]`: does the prediction for `indices[i]` change with the input at `indices[j]`?"""

    unit: str  # "sample" or "position"
    indices: list[int]
    cells: list[list[bool]]


@dataclass(frozen=True)
class Dependence:
    shown: list[str] = field(default_factory=list)  # what was probed and holds
    maps: list[DependenceMap] = field(default_factory=list)  # only where something crosses
