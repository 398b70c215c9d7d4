"""Two ways in which a cast keeps weights from training."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from gradproof.analysis.claims import Claim, Damage
from gradproof.analysis.facts import Analysis
from gradproof.analysis.places import at, inside_library, switch_around
from gradproof.source.sites import Site
from gradproof.trace.records import Value

_MOST_UNDERFLOW = 0.25  # of a gradient's norm


class Underflow(NamedTuple):
    """How much of a gradient was lost where it became float16."""

    value: Value  # the float16 value that it is the gradient of
    step: int
    lost: float  # relative


class Underflows(dict[Site, list[Underflow]]):
    """By the line that made the float16 value."""


class StaleCasts(dict[Site, int]):
    """For a backward: the leaves that it reaches through a cast from before their last step."""


def find(analysis: Analysis) -> Iterator[Claim]:
    yield from _stale_casts(analysis)
    yield from _underflows(analysis)


def _stale_casts(analysis: Analysis) -> Iterator[Claim]:
    for site, leaves in analysis.trace.window_records[StaleCasts].items():
        yield Claim(
            Damage.SEVERE,
            switch_around(site, ("autocast",)) or at(site),
            "the forward pass does not see the updates",
            "autocast keeps its casts of the weights until it is left",
            "enter autocast anew for each forward pass, and leave it before backward",
            leaves=leaves,
            step=analysis.trace.first_step + 1,
        )


def _underflows(analysis: Analysis) -> Iterator[Claim]:
    for site, found in analysis.trace.window_records[Underflows].items():
        lost = min(each.lost for each in found)
        if lost > _MOST_UNDERFLOW and (
            leaves := found[0].value.leaves & analysis.expected_to_train
        ):
            yield Claim(
                Damage.PARTIAL,
                at(site),
                f"{lost:.0%} of a gradient underflows in float16",
                "its gradient is too small for float16",
                "scale the loss with torch.amp.GradScaler, or use bfloat16",
                leaves=leaves,
                related=inside_library(site),
                step=found[0].step,
            )
