"""What the check of a custom backward has found. It is plain data, for a rule to judge."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Mismatch:
    """How a custom backward's gradient for one argument differs from the forward's slope."""

    place: int  # of the argument
    measured: float  # along one direction
    claimed: float
    gap: float  # over all directions, relative to the larger of the two
    factor: float | None  # set if the backward is off by one constant factor
    is_flat: bool  # the forward is piecewise constant
    is_smooth: bool  # it has no kinks or jumps nearby
    is_identity: bool
    is_absent: bool  # the backward gives None, or zeros
    passes_through: bool  # it returns the gradient that it is given
    ignores_upstream: bool
    is_linear: bool  # in the gradient that it is given
