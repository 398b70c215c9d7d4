"""The loss and the learning rate by step, as a report holds them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Curve:
    """The loss and the rate at each of `steps`. None: absent or not finite.

    In a long run, each loss is the mean over the steps since the point before.
    """

    name: str  # of the optimizer; in a trial, what was changed
    steps: list[int]
    losses: list[float | None]  # what was backpropagated, summed over a step's passes
    rates: list[float | None]  # the largest among the optimizer's groups
    chance: float | None = None  # the loss of the best constant prediction
    trained_share: float | None = None  # of the labels, if the loss ignores some

    @property
    def final_loss(self) -> float:
        """The mean over the last fifth of the points; infinite if a loss there is not finite."""
        tail = self.losses[-max(len(self.losses) // 5, 1) :]
        return sum(math.inf if loss is None else loss for loss in tail) / len(tail)


@dataclass(frozen=True)
class Learning:
    """Whether the run learns."""

    curves: list[Curve]  # one for each optimizer
    trials: list[Curve] = field(default_factory=list)  # of `--trials`; the first is as written
    remark: str | None = None  # what the trials showed, or why there were none


def number(value: float | None) -> str:
    return "not finite" if value is None or not math.isfinite(value) else f"{value:.3g}"


def change(values: Sequence[float | None]) -> str:
    """ "2.3 to 0.41", or "0.001" for a value that stays the same."""
    first, last = number(values[0]), number(values[-1])
    return first if len(set(values)) == 1 else f"{first} to {last}"


def context(curve: Curve) -> str:
    """What a loss has to be read against."""
    facts = [] if curve.chance is None else [f"chance is {number(curve.chance)}"]
    if curve.trained_share is not None:
        facts.append(f"{100 * curve.trained_share:.3g}% of the labels are trained on")
    return ", ".join(facts)


def heights(values: Sequence[float | None]) -> list[float | None]:
    """Each value between 0 and 1: from zero to the largest, or on a log scale for a wide range."""
    known = [value for value in values if value is not None]
    low, high = min(known, default=0.0), max(known, default=0.0)
    if low > 0 and high > 100 * low:
        return [None if v is None else math.log(v / low) / math.log(high / low) for v in values]
    low = min(low, 0.0)
    return [None if v is None else (v - low) / (high - low or 1) for v in values]
