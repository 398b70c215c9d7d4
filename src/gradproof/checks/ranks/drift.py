"""Lines up each parameter's marks from all ranks, and tells whether and when they came apart."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from gradproof.checks.ranks.records import Look, Mark, Sketch, SuspectKind, unpack
from gradproof.checks.ranks.replica import Group, Replica, Stepper, Suspect, Weight

# Unlike devices, or a change that each rank makes and takes back, leave replicas this far apart.
_WEIGHT_ROUND_OFF = 1e-3
_GRADIENT_ROUND_OFF = 1e-2

Seen = dict[int, tuple[Look, Mark]]  # one parameter on one rank, by the count of the look


class Copy(NamedTuple):
    """A parameter on one rank."""

    replica: Replica
    number: int  # in `replica.weights`
    stepper: Stepper


class Moment(NamedTuple):
    """A parameter on all of its ranks, as it went into one step."""

    looks: list[Look]
    marks: list[Mark]

    @property
    def step(self) -> int:
        return self.looks[0].step

    @property
    def is_identical(self) -> bool:
        return len({mark.digest for mark in self.marks}) == 1

    @property
    def weight_gap(self) -> float:
        return _gap([mark.weights for mark in self.marks])

    @property
    def gradients_differ(self) -> bool:
        gradients = [mark.gradient for mark in self.marks]
        is_partial = len({gradient.is_telling for gradient in gradients}) > 1
        return is_partial or _gap(gradients) > _GRADIENT_ROUND_OFF

    @property
    def rates_differ(self) -> bool:
        return any(look.rates != self.looks[0].rates for look in self.looks)

    @property
    def has_one_gradient(self) -> bool:
        """A collective gives every rank the very same numbers."""
        return len({m.gradient if m.gradient.is_telling else None for m in self.marks}) == 1


def _gap(sketches: list[Sketch]) -> float:
    return max(map(sketches[0].distance, set(sketches)))


@dataclass(eq=False)
class Course:
    """One parameter on two ranks or more, over the steps at which all of them looked."""

    copies: list[Copy] = field(default_factory=list)
    seen: list[Seen] = field(default_factory=list)  # for each copy

    @property
    def weight(self) -> Weight:
        return self.copies[0].replica.weights[self.copies[0].number]

    @cached_property
    def groups(self) -> list[Group]:
        """Its wrapper, as each rank saw it."""
        owners = ((copy.replica, copy.replica.weights[copy.number].group) for copy in self.copies)
        return [replica.groups[owner] for replica, owner in owners if owner is not None]

    @cached_property
    def moments(self) -> list[Moment]:
        """Without those in which a rank's weights can't be read, or are not finite."""
        counts = sorted(set.intersection(*map(set, self.seen)))
        rows = ([seen[count] for seen in self.seen] for count in counts)
        moments = [Moment([look for look, _ in row], [mark for _, mark in row]) for row in rows]
        return [m for m in moments if all(mark.weights.norm >= 0 for mark in m.marks)]

    @property
    def ends_identical(self) -> bool:
        """Equal weights before the first step show nothing."""
        return len(self.moments) > 1 and self.moments[-1].is_identical

    @cached_property
    def parting(self) -> int | None:
        """The first moment at which the copies differ, if they have not met again."""
        same = [moment.is_identical for moment in self.moments]
        if all(same) or any(same[same.index(False) :]):
            return None
        has_cause = self.gradients_differ or any(moment.rates_differ for moment in self.moments)
        is_real = has_cause or self.moments[-1].weight_gap > _WEIGHT_ROUND_OFF
        return same.index(False) if is_real else None

    @cached_property
    def gradients_differ(self) -> bool:
        return any(moment.gradients_differ for moment in self.moments)

    @cached_property
    def is_averaged(self) -> bool:
        """Do the ranks apply one and the same gradient?"""
        telling = [m for m in self.moments if any(mark.gradient.is_telling for mark in m.marks)]
        return bool(telling) and all(moment.has_one_gradient for moment in telling)

    def suspects(self, *kinds: SuspectKind) -> Iterator[Suspect]:
        for copy in self.copies:
            for suspect in copy.replica.suspects:
                if suspect.kind in kinds and copy.number in suspect.weights:
                    yield suspect


def courses_of(replicas: list[Replica]) -> list[Course]:
    """A parameter that several optimizers step is followed through the first."""
    courses: dict[str, Course] = {}
    unpacked: dict[str, list[Seen]] = {}  # ranks that agree have sent the same
    for replica in replicas:
        done: set[int] = set()
        for stepper in replica.steppers:
            if (sent := repr(stepper.looks)) not in unpacked:
                unpacked[sent] = _by_parameter(stepper.looks)
            for number, seen in zip(stepper.weights, unpacked[sent], strict=False):
                if number not in done:
                    done.add(number)
                    course = courses.setdefault(replica.weights[number].key, Course())
                    course.copies.append(Copy(replica, number, stepper))
                    course.seen.append(seen)
    return [course for course in courses.values() if len(course.copies) > 1]


def _by_parameter(looks: list[Look]) -> list[Seen]:
    seen: dict[int, Seen] = {}
    for look in looks:
        for place, mark in enumerate(unpack(look.marks)):
            seen.setdefault(place, {})[look.count] = look, mark
    return list(seen.values())
