"""What the probes found, as plain data."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import Enum, auto

from gradproof.report.dependence import DependenceMap
from gradproof.source.sites import Site


class Kind(Enum):
    SAMPLES = auto()
    FUTURE = auto()
    DOCUMENTS = auto()
    UNSHIFTED = auto()
    SHIFTED_TWICE = auto()
    PADDING_READ = auto()
    PADDING_SCORED = auto()
    IGNORED = auto()


@dataclass
class Place:
    """One operation of the taped pass."""

    op: str
    site: Site
    shapes: tuple[tuple[int, ...], tuple[int, ...]]  # of its first argument, and of its result
    made: Site | None = None  # where its weight was made


@dataclass
class Leak:
    kind: Kind
    evidence: str
    place: Place  # where it first crosses
    scramble: Place | None = None  # an earlier reshape that has put samples side by side
    is_single: bool = False  # the operation is given just one sequence, or one set
    is_shuffled: bool = False  # the batch was drawn at random
    reads_ahead: bool = False  # with unshifted labels: the model is not causal either
    share: float = 0.0  # of the scored labels that are padding


@dataclass
class Probes:
    step: int = 0
    leaks: list[Leak] = field(default_factory=list)
    shown: list[str] = field(default_factory=list)  # what holds, in the user's words
    maps: list[DependenceMap] = field(default_factory=list)
