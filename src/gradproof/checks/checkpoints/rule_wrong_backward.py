"""A checkpoint whose recomputation differs from its forward has a wrong gradient."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from gradproof.analysis.claims import Claim, Damage, Repair
from gradproof.analysis.facts import Analysis
from gradproof.analysis.places import also, at, inside_library
from gradproof.source.sites import Site

_TOLERANCE = 0.02


class Recomputation(NamedTuple):
    """How far what a checkpoint computed in backward is from what it computed in forward."""

    site: Site
    step: int
    difference: float  # relative
    first: Site | None  # the first operation whose saved value differs


class Recomputations(dict[Site, Recomputation]):
    """The largest difference for each checkpoint."""


def find(analysis: Analysis) -> Iterator[Claim]:
    for recomputed in analysis.trace.window_records[Recomputations].values():
        if recomputed.difference > _TOLERANCE:
            yield Claim(
                Damage.SEVERE,
                at(recomputed.site),
                "a checkpoint computes something else in backward than it did in forward",
                "its gradient is that of the second computation",
                "leave preserve_rng_state on, draw only from PyTorch's global generator, and "
                "change nothing that the function reads until backward has run",
                related=inside_library(recomputed.site)
                + also("the first saved value that differs is used", recomputed.first),
                details=[f"the two differ by {recomputed.difference:.0%}"],
                repair=Repair("switch", recomputed.site.instruction, "preserve_rng_state", True),
                step=recomputed.step,
                stands_alone=True,
            )
