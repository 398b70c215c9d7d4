"""What a run of one program leaves for the comparison, as plain data."""

from __future__ import annotations

import math
import pickle
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gradproof.source.location import Location

FLOAT32 = 2.0**-23  # the gap between 1 and the next float32


@dataclass(frozen=True)
class Sketch:
    """A few numbers that stand for a tensor. The sketch of a sum is the sum of the sketches."""

    sums: list[float]  # with random signs, which keeps norms and distances to about 20%
    samples: list[float]  # some elements, by which a part of the tensor is recognised
    bits: int  # the sum of the elements' bit patterns, which is the same in any layout

    @property
    def norm(self) -> float:
        return math.hypot(*self.sums)

    def __add__(self, other: Sketch) -> Sketch:
        return Sketch(
            [x + y for x, y in zip(self.sums, other.sums, strict=True)],
            [x + y for x, y in zip(self.samples, other.samples, strict=True)],
            (self.bits + other.bits) % 2**32,
        )


@dataclass(frozen=True)
class Setting:
    """One of an optimizer's settings, such as `lr`."""

    name: str
    value: str


@dataclass
class Reading:
    """One tensor in one step. A run that follows A gives it in A's layout, under A's name."""

    name: str
    shape: list[int]
    epsilon: float  # of its dtype
    before: Sketch
    after: Sketch
    gradient: Sketch | None = None
    is_trained: bool = False  # if not, it is a buffer, a frozen weight or an averaged copy
    settings: list[Setting] = field(default_factory=list)  # none for an update written by hand
    own_names: list[str] = field(default_factory=list)  # in the program that was run

    @property
    def value(self) -> Sketch:
        """What the other program's tensor is recognised by."""
        return self.before if self.is_trained else self.after


def apply_alike(ours: list[Setting], theirs: list[Setting]) -> bool:
    """Should equal gradients go into these two optimizers?

    Not if one program scales its loss and the other its rate, or has the decay in its loss.
    """
    return bool(ours and theirs) and not {"lr", "weight_decay"} & set(conflicts(ours, theirs))


def conflicts(ours: list[Setting], theirs: list[Setting]) -> dict[str, tuple[str, str]]:
    """The settings that both optimizers have, with different values."""
    return {x.name: (x.value, y.value) for x in ours for y in theirs if x.name == y.name and x != y}


@dataclass
class Step:
    """One round of updates, in which each weight is updated once at most."""

    readings: list[Reading] = field(default_factory=list)
    extra: list[Reading] = field(default_factory=list)  # trained tensors that A does not have
    epsilon: float = FLOAT32  # of the coarsest dtype that a layer has computed in
    seed: int = 0
    dropout_rates: list[float] = field(default_factory=list)
    dropout_shapes: int = 0  # a checksum of the masks' shapes, in order
    is_resumed: bool = False  # a new process, model or optimizer has taken over


@dataclass(frozen=True)
class Totals:
    """Sums over a tensor's elements. They ignore its layout, and add up over micro-batches."""

    count: int
    plain: float
    absolute: float
    squares: float

    def __add__(self, other: Totals) -> Totals:
        return Totals(
            self.count + other.count,
            self.plain + other.plain,
            self.absolute + other.absolute,
            self.squares + other.squares,
        )


@dataclass(frozen=True)
class Origin:
    """Where an operation was called."""

    stack: list[Location]  # the user's lines, innermost first
    library: str = ""  # the innermost line of a library other than PyTorch
    innermost: str = ""  # the file of PyTorch's, or of a library's, that made the call
    module: str = ""  # the class of the innermost module that was running
    built_at: Location | None = None  # the user's line that made this module

    def within(self, path: str) -> bool:
        return path in self.innermost.replace("\\", "/")


@dataclass
class Value:
    """One result of one operation in a traced step."""

    op: str
    origin: int  # an index into the trace's origins
    parents: list[int]  # indices into its values
    totals: Totals
    epsilon: float
    in_backward: bool
    layer: int  # numbers the last weight that went into it; 0 if none did
    is_weight: bool  # a parameter, or a view of one
    requires_grad: bool
    is_written: bool = True  # if not, it is a view, or was first seen as an argument
    is_loss: bool = False
    is_gradient: bool = False  # it is in a parameter's `.grad`
    tensor: str = ""  # the weight or buffer whose memory it is in
    gradient: Totals | None = None
    used: Totals | None = None  # of the rows that get a gradient, which leaves padding out
    draw: str = ""  # the operation and its numbers, if it used PyTorch's global generator
    dropout: float = 0.0


@dataclass(frozen=True)
class Event:
    """Something that was done to an optimizer: `what` is a setting's name or a method's."""

    what: str
    origin: int


@dataclass
class Trace:
    """All that one process computed in one step."""

    values: list[Value] = field(default_factory=list)
    origins: list[Origin] = field(default_factory=list)
    events: list[Event] = field(default_factory=list)


@dataclass(frozen=True)
class Run:
    """The steps of each rank, and the traces if they were asked for."""

    ranks: list[list[Step]]
    traces: list[Trace] = field(default_factory=list)

    @property
    def steps(self) -> list[Step]:
        return self.ranks[0]

    def steps_for(self, rank: int) -> list[Step]:
        """What the other program's `rank` is compared with."""
        return self.ranks[rank if rank < len(self.ranks) else 0]


class RankFolder:
    """Where one rank of a run keeps its files. A process that resumes the training adds to them."""

    def __init__(self, run: str, rank: int) -> None:
        self.path = Path(run, str(rank))

    def count(self) -> int:
        return len(list(self.path.glob("*.step")))

    def step(self, number: int) -> Path:
        return self.path / f"{number}.step"

    def gradient(self, number: int, index: int) -> Path:
        return self.path / f"{number}.{index}.gradient"

    @property
    def trace(self) -> Path:
        return self.path / "trace"


def read_run(run: str) -> Run:
    folders = [RankFolder(run, int(entry.name)) for entry in Path(run).iterdir()]
    folders.sort(key=lambda folder: int(folder.path.name))
    ranks = [[load(each.step(n + 1)) for n in range(each.count())] for each in folders]
    return Run(ranks, [load(each.trace) for each in folders if each.trace.exists()])


def write_run(folder: str, run: Run) -> None:
    for rank, steps in enumerate(run.ranks):
        for number, step in enumerate(steps, 1):
            store(RankFolder(folder, rank).step(number), step)


def load(file: Path) -> Any:
    """Only for the files of this command's private folder. A saved recording is never pickled."""
    return pickle.loads(file.read_bytes())


def store(file: Path, data: Step | Trace) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    draft = file.with_suffix(".draft")
    draft.write_bytes(pickle.dumps(data))
    draft.replace(file)
