"""What `gradproof compare` found, as plain data. Attributes mirror its JSON."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from gradproof.report import wording
from gradproof.source.location import Location

Stage = Literal["weights", "data", "forward", "loss", "gradient", "update"]
ComparisonVerdict = Literal["identical", "round-off", "different", "inconclusive"]


@dataclass(frozen=True)
class Line:
    side: Literal["a", "b"]
    location: Location
    label: str


@dataclass(frozen=True)
class ModuleGaps:
    """For each step, the module's largest gap and what round-off allows, as shares of its norm."""

    module: str
    gaps: list[float | None]  # None: not finite
    allowed: list[float | None]


@dataclass(frozen=True)
class Comparison:
    """Do two programs train alike?"""

    verdict: ComparisonVerdict
    message: str
    a: str = ""
    b: str = ""
    steps: int = 0  # that were compared
    resolution: float | None = None  # the smallest difference that would have shown
    step: int | None = None
    stage: Stage | None = None
    modules: list[str] = field(default_factory=list)
    size: float | None = None  # of the difference, over the norm of what differs
    pattern: str | None = None
    lines: list[Line] = field(default_factory=list)
    details: list[str] = field(default_factory=list)
    advice: str | None = None
    notes: list[str] = field(default_factory=list)  # what the verdict does not cover
    gaps: list[ModuleGaps] = field(default_factory=list)
    script_error: str | None = None
    not_restored: list[str] = field(default_factory=list)

    @property
    def is_equivalent(self) -> bool:
        return self.verdict in ("identical", "round-off")

    @property
    def tone(self) -> str:
        return "ok" if self.is_equivalent else "error" if self.verdict == "different" else "warning"

    @property
    def evidence(self) -> list[str]:
        """What follows the verdict's line in every format."""
        lines = [f"in {wording.some(self.modules, 6)}"] if self.modules else []
        lines += self.details
        if self.is_equivalent and self.resolution:
            lines.append(f"a difference of {self.resolution:.0e} of the gradient would have shown")
        return lines + ([f"to go on: {self.advice}"] if self.advice else [])
