"""What one rank records so that it can be compared with the others."""

from __future__ import annotations

import base64
import math
import struct
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal, NamedTuple

if TYPE_CHECKING:
    from gradproof.source.sites import Site
    from gradproof.trace.records import Value
    from gradproof.trace.training import Leaf

# What may drive replicas apart. Whether it has done so, only the comparison can say.
SuspectKind = Literal[
    "bypass",  # a forward pass went round the wrapper
    "no-sync",  # the wrapper was told not to average
    "second-backward",  # it averages once for each forward pass
    "no-backward",  # the gradients did not come from `backward`
    "unarmed",  # one of those, in steps that were not recorded
    "unwrapped",  # the parameter is in the wrapper's module, and the wrapper does not know it
    "cast",
    "written",
    "edited",  # the program changed gradients after they were averaged
    "clipped",  # a library did
    "reduced",  # gradients were given to a collective by hand
]
_LAYOUT = struct.Struct("<I4f")


class Sketch(NamedTuple):
    """Two numbers that are close for tensors that are close. NaN if there is no tensor."""

    norm: float
    projection: float

    @property
    def is_telling(self) -> bool:
        return 0 < self.norm < math.inf

    def distance(self, other: Sketch) -> float:
        """Roughly the relative difference of the two tensors; 0 if it can't be told."""
        if not math.isfinite(self.norm + other.norm) or not self.norm + other.norm:
            return 0.0
        gap = max(abs(self.norm - other.norm), abs(self.projection - other.projection))
        return gap / max(self.norm, other.norm)


class Reading(NamedTuple):
    """One parameter as it went into one step, in 20 bytes."""

    digest: int  # of the bits of its weights
    weights: Sketch
    gradient: Sketch


def pack(readings: Iterable[Reading]) -> str:
    parts = (_LAYOUT.pack(m.digest & 0xFFFFFFFF, *m.weights, *m.gradient) for m in readings)
    return base64.b64encode(b"".join(parts)).decode()


def unpack(text: str) -> list[Reading]:
    rows = _LAYOUT.iter_unpack(base64.b64decode(text))
    return [Reading(row[0], Sketch(*row[1:3]), Sketch(*row[3:])) for row in rows]


@dataclass(frozen=True)
class Sample:
    """The parameters of one optimizer, at one of its steps."""

    count: int  # of the optimizer's steps, which is the same on every rank
    step: int  # as the report counts
    rates: list[float]
    readings: str  # packed


@dataclass(eq=False)
class Wrapper:
    """A DistributedDataParallel."""

    site: Site
    ranks: tuple[int, ...]
    has_own_hook: bool = False  # the program decides how gradients are exchanged, and whether
    has_uneven_inputs: bool = False  # under `join`, the ranks' steps are not in line
    is_paused: bool = False  # nothing was averaged for its latest step, by `no_sync`
    may_be_averaged: bool = False  # its weights, while it was paused
    names: dict[Leaf, str] = field(default_factory=dict)  # what it is meant to keep in step


@dataclass(eq=False)
class Series:
    """The samples of one optimizer, and of those that are made in its place."""

    site: Site  # of its step
    wrapper: Wrapper | None  # of its first parameter
    steps: int = 0
    held: int = 0  # its leaves, as a set
    leaves: list[Leaf] = field(default_factory=list)  # in the order of the readings; it only grows
    samples: list[Sample] = field(default_factory=list)


@dataclass
class Suspicion:
    """When one line first and last did what it is suspected of, and to which leaves."""

    first: int
    last: int
    leaves: int = 0


@dataclass
class Returned:
    """What the backward of a custom collective did, in its first few calls from one line."""

    tries: int = 0
    has_talked: bool = False
    # Its result over this rank's slice of the gradient; None if it is no multiple of that.
    factors: list[float | None] = field(default_factory=list)


class Crossing(NamedTuple):
    """A live value was summed over ranks in place, or a custom Function gathered or summed it."""

    site: Site
    at: int
    ranks: tuple[int, ...]
    returned: Returned | None = None  # for a Function


class Crossings(dict["Value", Crossing]):
    """Those in the graphs that the trace keeps."""


@dataclass
class Replication:
    """It stays empty unless the process is one of several in a process group."""

    rank: int = 0
    world: int = 1
    wrappers: list[Wrapper] = field(default_factory=list)
    series: dict[Leaf, Series] = field(default_factory=dict)  # by the first parameter
    suspects: dict[tuple[SuspectKind, Site], Suspicion] = field(default_factory=dict)
    returned: dict[Site, Returned] = field(default_factory=dict)
    weights_sent_in: int = 0  # the latest step in which a collective may have been given weights
    is_sharded: bool = False  # some parameters are distributed tensors
    talks: bool = False  # gradients, or values that have one, were given to a collective

    def suspect(self, kind: SuspectKind, site: Site, step: int, leaves: int) -> None:
        suspicion = self.suspects.setdefault((kind, site), Suspicion(step, step))
        suspicion.last = step
        suspicion.leaves |= leaves
