"""Says whether a parameter's copies were meant to agree, and which line drove them apart."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from gradproof.checks.ranks.drift import History
from gradproof.checks.ranks.records import SuspectKind
from gradproof.checks.ranks.replica import Suspect
from gradproof.report import Severity
from gradproof.source.location import Location

# The lasting ones come first: they would spoil the step even if all else were right.
_STOP_AVERAGING: tuple[SuspectKind, ...] = (
    "unwrapped",
    "bypass",
    "no-sync",
    "second-backward",
    "no-backward",
    "unarmed",
    "cast",
)
_MAY_FOLLOW = ("gradients", "state")


class Blame(NamedTuple):
    """A cause, which `unsynced-ranks` puts into words."""

    cause: str
    severity: Severity
    location: Location
    step: int


def blames(histories: list[History]) -> list[tuple[Blame, History]]:
    """Once some parameters differ, a clipping by their norm passes that on to all the others."""
    found = list(_all_blames(histories))
    causes = [b for b, _ in found if b.severity == "error" and b.cause not in _MAY_FOLLOW]
    began = min((cause.step for cause in causes), default=math.inf)
    return [pair for pair in found if pair[0].cause not in _MAY_FOLLOW or pair[0].step < began]


def _all_blames(histories: list[History]) -> Iterator[tuple[Blame, History]]:
    loose = [history for history in histories if not history.groups]
    # The parts of a sum get equal gradients too, such as the biases of a layer that is split.
    modules = {c.weight.module for c in loose if c.is_averaged and c.weight.is_matrix}
    all_averaged = not any(history.gradients_differ for history in loose)
    some_averaged = any(
        c.groups or c.is_averaged or c.copies[0].replica.is_sharded for c in histories
    )
    began_alike = all(history.parting != 0 for history in loose)
    for history in histories:
        if history.parting is None or is_out_of_line(history):
            continue
        if history.groups:
            yield _inside_wrapper(history), history
        elif history.is_averaged:
            if all_averaged or history.weight.module in modules:
                yield _with_equal_gradients(history), history
        elif history.gradients_differ and (some_averaged or began_alike):
            yield _left_alone(history, some_averaged), history


def is_out_of_line(history: History) -> bool:
    return any(group.has_uneven_inputs for group in history.groups)


def _span(history: History) -> tuple[int, int]:
    """The steps into which the copies last went as one, and first did not."""
    parting = history.parting or 0
    return history.moments[parting - 1].step if parting else 0, history.moments[parting].step


def _during(history: History, *kinds: SuspectKind) -> list[Suspect]:
    """Those that were at work as the copies parted, in the order of `kinds`."""
    together, apart = _span(history)
    found = [
        suspect
        for suspect in history.suspects(*kinds)
        if suspect.first <= apart and (suspect.last >= together or suspect.kind == "unwrapped")
    ]
    return sorted(found, key=lambda suspect: kinds.index(suspect.kind))


def _inside_wrapper(history: History) -> Blame:
    (together, apart), groups = _span(history), history.groups
    lapses = _during(history, *_STOP_AVERAGING)
    before = history.moments[max((history.parting or 0) - 1, 0)]
    is_unseen = apart > together + 1  # steps went by between the two samples
    if lapses and (before.gradients_differ or is_unseen or lapses[0].kind == "unwrapped"):
        lapse = lapses[0]
        step = max(min(s.first for s in lapses if s.kind in (lapse.kind, "unarmed")), together)
        if groups[0].may_average_later:
            return Blame("paused", "note", lapse.location, step)
        return Blame(lapse.kind, "error", lapse.location, step)
    if groups[0].may_drift and history.gradients_differ:
        return Blame("own-hook", "note", groups[0].location, together)
    if history.parting and not before.has_one_gradient:
        edits = (suspect.location for suspect in _during(history, "edited", "clipped"))
        line = next(edits, history.copies[0].stepper.location)
        return Blame("gradients", "error", line, together)
    return _with_equal_gradients(history)


def _with_equal_gradients(history: History) -> Blame:
    (together, apart), first = _span(history), history.copies[0]
    made = first.replica.places[history.weight.made]
    writes = [suspect for suspect in _during(history, "written") if suspect.last > together]
    runs = Counter(suspect.location for suspect in writes)
    write = min(writes, key=lambda each: runs[each.location], default=None)  # by the fewest ranks
    if not history.parting:
        return Blame("start", "error", write.location if write else made, apart)
    for moment in history.moments[history.parting - 1 : history.parting + 1]:
        if moment.rates_differ:
            return Blame("rates", "error", first.stepper.location, moment.step)
    if write is not None:
        return Blame("written", "error", write.location, max(write.first, together + 1))
    return Blame("state", "error", first.stepper.location, max(together, 1))


def _left_alone(history: History, some_averaged: bool) -> Blame:
    """Nothing averages its gradient. A shard, an expert and a private head look the same."""
    replica, step = history.copies[0].replica, max(_span(history)[0], 1)
    made = replica.places[history.weight.made]
    if some_averaged:
        return Blame("outside", "note", made, step)
    for suspect in _during(history, "reduced"):
        return Blame("reduced", "warning", suspect.location, step)
    return Blame("separate", "note", history.copies[0].stepper.location, step)
