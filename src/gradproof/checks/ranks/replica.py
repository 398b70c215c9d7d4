"""What a rank tells the command about its parameters. It is plain data, and goes as JSON."""

from __future__ import annotations

from dataclasses import dataclass

from gradproof.checks.ranks.records import Sample, SuspectKind
from gradproof.source.location import Location


@dataclass(frozen=True)
class Group:
    """A DistributedDataParallel."""

    key: str  # the same on each of its ranks
    location: Location
    may_drift: bool  # by the program's own choice, in a communication hook
    has_uneven_inputs: bool
    may_average_later: bool  # it is under `no_sync` for whole steps, as in local SGD


@dataclass(frozen=True)
class Weight:
    key: str  # the same for its replicas
    name: str
    module: str
    is_matrix: bool
    group: int | None  # in `Replica.groups`
    made: int  # in `Replica.places`


@dataclass(frozen=True)
class Stepper:
    """An optimizer."""

    location: Location
    weights: list[int]  # in `Replica.weights`, in the order of the readings
    samples: list[Sample]


@dataclass(frozen=True)
class Suspect:
    kind: SuspectKind
    location: Location
    first: int  # step
    last: int
    weights: list[int]


@dataclass(frozen=True)
class Replica:
    rank: int
    world: int
    groups: list[Group]
    weights: list[Weight]
    places: list[Location]
    steppers: list[Stepper]
    suspects: list[Suspect]
    is_sharded: bool
    is_coupled: bool  # gradients pass between it and other ranks
    nan_distance: int  # 0: it made its first NaN; 1: its forward pass was given it; 2: neither
