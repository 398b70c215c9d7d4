"""How far two runs are apart, for each tensor in each step, and how much of that is round-off."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from gradproof.comparing.records import FLOAT32, Reading, Run, Sketch, Step, apply_alike

Quantity = Literal["weights", "gradient", "update"]
_ORDER: tuple[Quantity, ...] = ("weights", "gradient", "update")
# Shares of a norm that are taken for round-off without a measurement.
_OF_GRADIENT, _OF_UPDATE = 1e-5, 5e-5
_TIMES_NOISE = 10
_NEGLIGIBLE = 1e-6  # of the whole gradient, as for a bias before a BatchNorm


class Key(NamedTuple):
    step: int
    quantity: Quantity
    rank: int
    name: str


@dataclass(frozen=True)
class Gap:
    """One quantity as each program has it, in the sums of a sketch."""

    a: list[float]
    b: list[float]
    allowed: float
    is_same_bits: bool = False

    @property
    def size(self) -> float:
        size = math.dist(self.a, self.b)
        return size if math.isfinite(size) else math.inf

    @property
    def norm(self) -> float:
        return _norm(self.a) or _norm(self.b)

    @property
    def is_over(self) -> bool:
        return self.size > self.allowed


Gaps = dict[Key, Gap]


def between(a: Run, b: Run) -> Gaps:
    """In the order in which they come about, over the steps that both have made."""
    found: Gaps = {}
    for rank, ours in enumerate(b.ranks):
        theirs = a.steps_for(rank)
        # What is constant shows in the gradient if it matters. Rank 0 may keep an average alone.
        states = changing(theirs) | changing(ours) if rank < len(a.ranks) else set()
        unforced = []
        for number, pair in enumerate(zip(theirs, ours, strict=False), 1):
            earlier = (theirs[number - 2], ours[number - 2]) if number > 1 else (Step(), Step())
            for name, quantity, gap, is_forced in _in_step(*pair, earlier, states):
                found[key := Key(number, quantity, rank, name)] = gap
                unforced += [] if is_forced else [key]
        for key in unforced:
            # A loss may be scaled and the rate too. Adam shows a gradient's size one step late.
            updates = (key._replace(step=key.step + n, quantity="update") for n in (0, 1))
            if found[key].is_over and not any(found[k].is_over for k in updates if k in found):
                del found[key]
    return dict(sorted(found.items(), key=lambda kv: (kv[0].step, _ORDER.index(kv[0].quantity))))


def _in_step(
    a: Step, b: Step, earlier: tuple[Step, Step], states: set[str]
) -> Iterator[tuple[str, Quantity, Gap, bool]]:
    ours = {reading.name: reading for reading in b.readings}
    ends = [{reading.name: reading.after for reading in step.readings} for step in earlier]
    whole = math.hypot(*(_norm(r.gradient.sums) for r in a.readings if r.is_trained and r.gradient))
    alone = [(r, True) for r in a.readings if r.is_trained and r.name not in ours]
    for reading, is_in_a in alone + [(r, False) for r in b.extra if not a.extra]:
        if reading.gradient is None or reading.gradient.norm > _NEGLIGIBLE * whole:
            there, missing = reading.after.sums, [0.0] * len(reading.after.sums)
            gap = Gap(there, missing, 0) if is_in_a else Gap(missing, there, 0)
            yield reading.name, "weights", gap, True
    for x in a.readings:
        y = ours.get(x.name)
        if y is None or not (x.is_trained or y.is_trained or x.name in states):
            continue
        rounding = 2 * max(x.epsilon, y.epsilon) * _norm(x.after.sums)
        last = [end.get(x.name) for end in ends] if all(x.name in e for e in ends) else [None] * 2
        if x.is_trained and y.is_trained:
            starts = _minus(x.before, last[0]), _minus(y.before, last[1])
            yield x.name, "weights", Gap(*starts, 2 * rounding, x.before == y.before), True
        if (x.is_trained and (y.is_trained or not y.gradient)) or (y.is_trained and not x.gradient):
            if gradients := _of_gradients(x, y, FLOAT32 * whole):
                yield x.name, "gradient", gradients, apply_alike(x.settings, y.settings)
        start = y.before if y.is_trained else last[1] or x.before
        updates = _minus(x.after, x.before), _minus(y.after, start)
        allowed = _OF_UPDATE * _norm(updates[0]) + rounding
        yield x.name, "update", Gap(*updates, allowed, x.after.bits == y.after.bits), True


def _of_gradients(x: Reading, y: Reading, least: float) -> Gap | None:
    if x.gradient is None and y.gradient is None:
        return None
    zero = Sketch([0.0] * len(x.after.sums), [], 0)
    a, b = x.gradient or zero, y.gradient or zero
    return Gap(a.sums, b.sums, _OF_GRADIENT * _norm(a.sums) + least, a.bits == b.bits)


def changing(steps: list[Step]) -> set[str]:
    readings = (reading for step in steps for reading in step.readings)
    return {reading.name for reading in readings if reading.before.bits != reading.after.bits}


def _minus(sketch: Sketch, start: Sketch | None) -> list[float]:
    return [x - y for x, y in zip(sketch.sums, start.sums, strict=True)] if start else sketch.sums


def _norm(sums: list[float]) -> float:
    return norm if math.isfinite(norm := math.hypot(*sums)) else 0.0


def with_noise(gaps: Gaps, noise: Gaps) -> Gaps:
    """`noise` is between a run and the same run with its weights moved by their last bits."""
    shares = {key: share(each.values()) for key, each in by_step(noise).items()}
    widened = dict(gaps)
    for key in gaps.keys() & noise.keys():
        # The noise of a small tensor is measured badly, so it gets at least the whole model's.
        typical = shares[key.step, key.quantity] * gaps[key].norm * (key.quantity != "weights")
        if math.isfinite(size := max(noise[key].size, typical)):
            widened[key] = replace(gaps[key], allowed=max(gaps[key].allowed, _TIMES_NOISE * size))
    return widened


def by_step(gaps: Gaps) -> dict[tuple[int, Quantity], Gaps]:
    groups: dict[tuple[int, Quantity], Gaps] = defaultdict(dict)
    for key, gap in gaps.items():
        groups[key.step, key.quantity][key] = gap
    return groups


def first_over(gaps: Gaps) -> Gaps:
    """Those of the first step and quantity with more than round-off."""
    return next(iter(by_step({k: gap for k, gap in gaps.items() if gap.is_over}).values()), {})


def share(gaps: Iterable[Gap], of_allowed: bool = False) -> float:
    """The size of these gaps together, or what is allowed them, over the quantity's norm."""
    pairs = [(gap.allowed if of_allowed else gap.size, gap.norm) for gap in gaps]
    return math.hypot(*(size for size, _ in pairs)) / (math.hypot(*(n for _, n in pairs)) or 1)


def factor(gaps: Iterable[Gap]) -> float | None:
    """The number by which B's values are A's, if one number accounts for the gap."""
    pairs = [pair for gap in gaps for pair in zip(gap.a, gap.b, strict=True)]
    if not (square := sum(x * x for x, _ in pairs)) or not math.isfinite(square):
        return None
    ratio = sum(x * y for x, y in pairs) / square
    rest = math.hypot(*(y - ratio * x for x, y in pairs))
    is_scalar = sum(x != 0 for x, _ in pairs) < 2  # any two numbers have a ratio
    return ratio if rest <= 0.02 * math.dist(*zip(*pairs, strict=True)) and not is_scalar else None
