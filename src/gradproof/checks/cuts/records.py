"""What lies between a cut and the layer that made its value."""

from __future__ import annotations

from dataclasses import dataclass, field

from gradproof.source.sites import Instruction, Site

Piece = tuple[Site, int]  # one result of a `split`, `chunk` or `unbind`
_LEAST_SHARE = 0.1


@dataclass
class CutSources:
    """Cuts go by their line."""

    draws: set[Instruction] = field(default_factory=set)  # the value is `mean + scale * noise`
    pieces: dict[Instruction, set[Piece]] = field(default_factory=dict)  # of a layer's output
    reached: set[Piece] = field(default_factory=set)  # by any backward pass
    # For each such layer: the least share of its units whose weights had a gradient of zero.
    idle_units: dict[Site, float] = field(default_factory=dict)

    def idle_behind(self, cut: Instruction) -> list[Site]:
        """The splits of which a piece leads nowhere else, so that its units never train."""
        pieces = self.pieces.get(cut, set()) - self.reached
        return [site for site, _ in pieces if self.idle_units.get(site, 0) >= _LEAST_SHARE]
