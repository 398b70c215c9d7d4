"""What the checks on learning record, as plain data. All of it lasts for the whole run."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from gradproof.source.sites import Instruction, Site
from gradproof.trace.training import Leaf, Optimizer

FIRST_STEPS = 10  # the thresholds on the start of a run were measured over this many
DEAD_RATE = 1.001e-3  # of the peak; the margin lets three cuts by 0.1 count
_MOST_POINTS = 256


class Point(NamedTuple):
    """One step of an optimizer. NaN stands for a loss that was not seen."""

    step: int
    loss: float
    rate: float | None


@dataclass
class Schedule:
    """The scheduler that was last made for an optimizer."""

    kind: str
    made: Site
    stepped: Site | None = None  # the line that advances it
    follows_metric: bool = False  # like ReduceLROnPlateau


@dataclass(eq=False)
class History:
    """The loss and the rate of one optimizer, in bounded space."""

    optimizer: Optimizer | None  # None for weights that are updated by hand
    momentum: float = 0.0
    maximizes: bool = False
    schedule: Schedule | None = None
    count: int = 0
    first: list[Point] = field(default_factory=list)  # up to `FIRST_STEPS`
    latest: Point = Point(0, math.nan, None)
    points: list[Point] = field(default_factory=list)  # each is the mean of `stride` steps
    stride: int = 1
    highs: list[Point] = field(default_factory=list)  # each loss is twice the one before, or more
    gradients: list[float] = field(default_factory=list)  # the norms at those steps
    passes: list[Instruction] = field(default_factory=list)  # the backward calls of the last step
    added_pass: Instruction | None = None  # one that came on top of those as the loss leapt
    updates: list[float] = field(default_factory=list)  # over the weights, in the first steps
    decay_over_gradient: float = 0.0  # in the first step
    peak_rate: float = 0.0
    is_rate_rising: bool = False  # from the step before the latest
    is_range_test: bool = False  # the rate grows by a constant factor
    dead_since: int = 0  # the step from which the rate has been next to nothing
    dead_steps: int = 0

    def add(self, point: Point) -> None:
        if len(self.first) < FIRST_STEPS:
            self.first.append(point)
        if point.rate is not None:
            self._note_rate(point.rate, point.step)
        self.latest = point
        self._thin(point)

    def _note_rate(self, rate: float, step: int) -> None:
        self.is_rate_rising = self.latest.rate is not None and rate > self.latest.rate
        self.is_range_test = self.is_rate_rising and (
            self.is_range_test or self._is_geometric(rate)
        )
        self.peak_rate = max(self.peak_rate, rate)
        if rate <= DEAD_RATE * self.peak_rate and not self.is_rate_rising:
            self.dead_since, self.dead_steps = self.dead_since or step, self.dead_steps + 1
        else:
            self.dead_since = self.dead_steps = 0

    def _is_geometric(self, rate: float) -> bool:
        first = [point.rate for point in self.first[:2] if point.rate]
        return (
            len(first) == 2
            and self.count > 2
            and math.isclose(rate / (self.latest.rate or 1), first[1] / first[0], rel_tol=0.01)
        )

    def _thin(self, point: Point) -> None:
        earlier = self.count % self.stride  # steps that the last point has so far
        if earlier:
            mean = (self.points.pop().loss * earlier + point.loss) / (earlier + 1)
            point = Point(point.step, mean, point.rate)
        elif len(self.points) == _MOST_POINTS:
            pairs = zip(self.points[::2], self.points[1::2], strict=True)
            self.points = [Point(b.step, (a.loss + b.loss) / 2, b.rate) for a, b in pairs]
            self.stride *= 2
        self.points.append(point)
        self.count += 1


class Histories(list[History]):
    """In the order of their first steps. Of many optimizers, the first and the latest are kept."""


class Misuse(Enum):
    """What is wrong with the arguments of a loss."""

    SQUASHED_LOGITS = auto()  # probabilities, or the output of a ReLU, where logits are due
    NOT_LOG_PROBABILITIES = auto()
    WRONG_AXIS = auto()
    TARGET_AXIS = auto()  # soft targets that sum to 1 along another axis
    TARGET_NOT_PROBABILITIES = auto()
    TARGET_NOT_LOGS = auto()
    OUT_OF_REACH = auto()
    ALL_IGNORED = auto()


@dataclass(eq=False)
class LossLine:
    """The calls of a loss function from one line, as far as they were backpropagated."""

    site: Site
    function: str
    step: int
    leaves: int = 0
    producer: str = ""  # the operation that made the prediction, reshapes aside
    produced_at: Site | None = None  # None inside an nn.Sequential, where the line says nothing
    source: Site | None = None  # the same, wherever it is
    classes: int = 0
    is_reduced: bool = True
    is_whole_loss: bool = False  # it was backpropagated with nothing but sums and factors after it
    calls: int = 0
    misuses: Counter[Misuse] = field(default_factory=Counter)
    numbers: dict[str, float] = field(default_factory=dict)  # of the latest call
    values: dict[int, list[float]] = field(default_factory=dict)  # for each label, by step
    labels: float = 0.0
    trained_labels: float = 0.0


class LossLines(dict[Site, LossLine]):
    """Every line whose loss function was backpropagated in a recorded step."""


class StaleLosses(dict[Site, tuple[int, int]]):
    """Backward calls whose whole graph is older than two updates: first step, and leaves."""


@dataclass(eq=False)
class Layer:
    """A linear, convolutional or recurrent layer in the first steps."""

    weight: Leaf
    site: Site
    is_recurrent: bool
    initialised: Site | None  # the program's own line, if the layer's default was replaced
    fed_at: Site | None = None  # the call of its outermost module
    gain: float = 1.0  # the weights' RMS times the root of the fan-in; 0.58 by default
    input_rms: float | None = None  # None unless the layer reads the data
    input_peak: float | None = None
    is_normalised: bool = False  # its output goes straight into a normalisation
    activation: str = ""
    # By step, the share of its units that are saturated, or never switch, on a whole batch.
    stuck: list[float] = field(default_factory=list)
    copies: list[float] = field(default_factory=list)  # by step, the share of equal units


@dataclass
class Layers:
    """The first layers that the program used."""

    by_weight: dict[Leaf, Layer] = field(default_factory=dict)
    hidden: int = 0  # the leaves whose output goes on into another layer


@dataclass
class EvalMode:
    """An `eval()` after which the whole model was trained."""

    site: Site
    is_loader: bool  # `from_pretrained` called it
    step: int = 0
    leaves: int = 0
    layers: str = ""  # the kind that it changes
    was_measured: bool = False  # gradients were turned off between it and the next backward
    has_returned: bool = False  # so has the function that called it
    had_trained: bool = False  # before, in training mode
    has_no_statistics: bool = False  # a BatchNorm has never seen a batch


class EvalModes(dict[Site, EvalMode]):
    """By the line of the `eval()`."""


@dataclass
class Noise:
    """A model that ran without gradients, and with dropout on or with batch statistics."""

    site: Site  # the model's call; with `ignores_mode`, the call of `F.dropout`
    layers: str
    step: int
    switched_on: Site | None = None  # a `train()` while gradients were off
    ignores_mode: bool = False
    scored: Site | None = None  # where its output was compared with the targets


class Noises(dict[Site, Noise]):
    """Those that were scored, and never trained on."""


@dataclass
class Unapplied:
    """A checkpoint whose weights nothing has touched."""

    site: Site
    step: int
    has_more: bool  # it also holds something to read it for, such as a best score
    has_resumed: bool = False  # an optimizer's state was loaded meanwhile
    used_at: Site | None = None  # where a fresh layer of the same shape ran
    is_trained: bool = False


class Mismatch(NamedTuple):
    """A `load_state_dict` that has used next to none of its keys."""

    site: Site
    step: int
    loaded: int
    wanted: int
    examples: list[str]  # a key of the model's, and one of the checkpoint's if it has any


@dataclass
class Loads:
    unapplied: dict[Site, Unapplied] = field(default_factory=dict)
    mismatches: dict[Site, Mismatch] = field(default_factory=dict)
