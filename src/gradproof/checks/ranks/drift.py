"""Lines up each parameter's readings from all ranks, and tells whether and when they came apart."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from gradproof.checks.ranks.records import Reading, Sample, Sketch, SuspectKind, unpack
from gradproof.checks.ranks.replica import Group, Replica, Stepper, Suspect, Weight

# Unlike devices, or a change that each rank makes and takes back, leave replicas this far apart.
_WEIGHT_ROUND_OFF = 1e-3
_GRADIENT_ROUND_OFF = 1e-2

Seen = dict[int, tuple[Sample, Reading]]  # one parameter on one rank, by the count of the sample


class Copy(NamedTuple):
    """A parameter on one rank."""

    replica: Replica
    number: int  # in `replica.weights`
    stepper: Stepper


class Moment(NamedTuple):
    """A parameter on all of its ranks, as it went into one step."""

    samples: list[Sample]
    readings: list[Reading]

    @property
    def step(self) -> int:
        return self.samples[0].step

    @property
    def is_identical(self) -> bool:
        return len({reading.digest for reading in self.readings}) == 1

    @property
    def weight_gap(self) -> float:
        return _gap([reading.weights for reading in self.readings])

    @property
    def gradients_differ(self) -> bool:
        gradients = [reading.gradient for reading in self.readings]
        is_partial = len({gradient.is_telling for gradient in gradients}) > 1
        return is_partial or _gap(gradients) > _GRADIENT_ROUND_OFF

    @property
    def rates_differ(self) -> bool:
        return any(sample.rates != self.samples[0].rates for sample in self.samples)

    @property
    def has_one_gradient(self) -> bool:
        """A collective gives every rank the very same numbers."""
        return len({m.gradient if m.gradient.is_telling else None for m in self.readings}) == 1


def _gap(sketches: list[Sketch]) -> float:
    return max(map(sketches[0].distance, set(sketches)))


@dataclass(eq=False)
class History:
    """One parameter on two ranks or more, over the steps at which all of them took a sample."""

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
        moments = [
            Moment([sample for sample, _ in row], [reading for _, reading in row]) for row in rows
        ]
        return [m for m in moments if all(reading.weights.norm >= 0 for reading in m.readings)]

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
        telling = [
            m for m in self.moments if any(reading.gradient.is_telling for reading in m.readings)
        ]
        return bool(telling) and all(moment.has_one_gradient for moment in telling)

    def suspects(self, *kinds: SuspectKind) -> Iterator[Suspect]:
        for copy in self.copies:
            for suspect in copy.replica.suspects:
                if suspect.kind in kinds and copy.number in suspect.weights:
                    yield suspect


def histories_of(replicas: list[Replica]) -> list[History]:
    """A parameter that several optimizers step is followed through the first."""
    histories: dict[str, History] = {}
    unpacked: dict[str, list[Seen]] = {}  # ranks that agree have sent the same
    for replica in replicas:
        done: set[int] = set()
        for stepper in replica.steppers:
            if (sent := repr(stepper.samples)) not in unpacked:
                unpacked[sent] = _by_parameter(stepper.samples)
            for number, seen in zip(stepper.weights, unpacked[sent], strict=False):
                if number not in done:
                    done.add(number)
                    history = histories.setdefault(replica.weights[number].key, History())
                    history.copies.append(Copy(replica, number, stepper))
                    history.seen.append(seen)
    return [history for history in histories.values() if len(history.copies) > 1]


def _by_parameter(samples: list[Sample]) -> list[Seen]:
    seen: dict[int, Seen] = {}
    for sample in samples:
        for place, reading in enumerate(unpack(sample.readings)):
            seen.setdefault(place, {})[sample.count] = sample, reading
    return list(seen.values())
