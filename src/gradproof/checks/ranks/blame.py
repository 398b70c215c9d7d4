"""Says whether a parameter's copies were meant to agree, and which line drove them apart."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from gradproof.checks.ranks.drift import Course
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


def blames(courses: list[Course]) -> list[tuple[Blame, Course]]:
    """Once some parameters differ, a clipping by their norm passes that on to all the others."""
    found = list(_all_blames(courses))
    causes = [b for b, _ in found if b.severity == "error" and b.cause not in _MAY_FOLLOW]
    began = min((cause.step for cause in causes), default=math.inf)
    return [pair for pair in found if pair[0].cause not in _MAY_FOLLOW or pair[0].step < began]


def _all_blames(courses: list[Course]) -> Iterator[tuple[Blame, Course]]:
    loose = [course for course in courses if not course.groups]
    # The parts of a sum get equal gradients too, such as the biases of a layer that is split.
    modules = {c.weight.module for c in loose if c.is_averaged and c.weight.is_matrix}
    all_averaged = not any(course.gradients_differ for course in loose)
    some_averaged = any(
        c.groups or c.is_averaged or c.copies[0].replica.is_sharded for c in courses
    )
    began_alike = all(course.parting != 0 for course in loose)
    for course in courses:
        if course.parting is None or is_out_of_line(course):
            continue
        if course.groups:
            yield _inside_wrapper(course), course
        elif course.is_averaged:
            if all_averaged or course.weight.module in modules:
                yield _with_equal_gradients(course), course
        elif course.gradients_differ and (some_averaged or began_alike):
            yield _left_alone(course, some_averaged), course


def is_out_of_line(course: Course) -> bool:
    return any(group.has_uneven_inputs for group in course.groups)


def _span(course: Course) -> tuple[int, int]:
    """The steps into which the copies last went as one, and first did not."""
    parting = course.parting or 0
    return course.moments[parting - 1].step if parting else 0, course.moments[parting].step


def _during(course: Course, *kinds: SuspectKind) -> list[Suspect]:
    """Those that were at work as the copies parted, in the order of `kinds`."""
    together, apart = _span(course)
    found = [
        suspect
        for suspect in course.suspects(*kinds)
        if suspect.first <= apart and (suspect.last >= together or suspect.kind == "unwrapped")
    ]
    return sorted(found, key=lambda suspect: kinds.index(suspect.kind))


def _inside_wrapper(course: Course) -> Blame:
    (together, apart), groups = _span(course), course.groups
    lapses = _during(course, *_STOP_AVERAGING)
    before = course.moments[max((course.parting or 0) - 1, 0)]
    is_unseen = apart > together + 1  # steps went by between the two looks
    if lapses and (before.gradients_differ or is_unseen or lapses[0].kind == "unwrapped"):
        lapse = lapses[0]
        step = max(min(s.first for s in lapses if s.kind in (lapse.kind, "unarmed")), together)
        if groups[0].may_average_later:
            return Blame("paused", "note", lapse.location, step)
        return Blame(lapse.kind, "error", lapse.location, step)
    if groups[0].may_drift and course.gradients_differ:
        return Blame("own-hook", "note", groups[0].location, together)
    if course.parting and not before.has_one_gradient:
        edits = (suspect.location for suspect in _during(course, "edited", "clipped"))
        line = next(edits, course.copies[0].stepper.location)
        return Blame("gradients", "error", line, together)
    return _with_equal_gradients(course)


def _with_equal_gradients(course: Course) -> Blame:
    (together, apart), first = _span(course), course.copies[0]
    made = first.replica.places[course.weight.made]
    writes = [suspect for suspect in _during(course, "written") if suspect.last > together]
    runs = Counter(suspect.location for suspect in writes)
    write = min(writes, key=lambda each: runs[each.location], default=None)  # by the fewest ranks
    if not course.parting:
        return Blame("start", "error", write.location if write else made, apart)
    for moment in course.moments[course.parting - 1 : course.parting + 1]:
        if moment.rates_differ:
            return Blame("rates", "error", first.stepper.location, moment.step)
    if write is not None:
        return Blame("written", "error", write.location, max(write.first, together + 1))
    return Blame("state", "error", first.stepper.location, max(together, 1))


def _left_alone(course: Course, some_averaged: bool) -> Blame:
    """Nothing averages its gradient. A shard, an expert and a private head look the same."""
    replica, step = course.copies[0].replica, max(_span(course)[0], 1)
    made = replica.places[course.weight.made]
    if some_averaged:
        return Blame("outside", "note", made, step)
    for suspect in _during(course, "reduced"):
        return Blame("reduced", "warning", suspect.location, step)
    return Blame("separate", "note", course.copies[0].stepper.location, step)
