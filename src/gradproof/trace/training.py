"""What is recorded of parameters, optimizers and their steps."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from gradproof.source.sites import Site

if TYPE_CHECKING:
    from gradproof.trace.records import Backward

_MOST_KINDS = 256  # of steps, for one optimizer


@dataclass(eq=False)
class Model:
    """An outermost module, under the name of the variable that holds it."""

    name: str
    provisional: bool = False  # it was only seen as somebody's `self`


@dataclass(slots=True)
class Streak:
    """The steps in which something happened, in constant space."""

    last: int = 0
    longest_gap: int = 0

    def note(self, step: int) -> None:
        if self.last and step - self.last > self.longest_gap:
            self.longest_gap = step - self.last
        self.last = step

    def has_ended(self, step: int, patience: int) -> bool:
        """Has it paused for `patience` steps, and for much longer than it ever did?"""
        return 0 < self.last <= step - max(patience, 3 * self.longest_gap)


class Moment(NamedTuple):
    """A line, and the step in which it ran."""

    site: Site
    step: int


@dataclass(eq=False)
class Leaf:
    """A parameter, or another tensor at which gradients end."""

    index: int
    shape: tuple[int, ...]
    dtype: str
    is_parameter: bool
    trainable: bool
    made: Site | None  # None if it is older than the watch
    born: int
    name: str = ""
    model: Model | None = None
    unregistered_attribute: str = ""  # the attribute that hides it from `.parameters()`, if any
    in_eval: bool = False
    from_library: bool = False  # an installed library built it
    loaded: bool = False  # its values came from elsewhere, not from an initialiser
    attached: Site | None = None  # where it was put into a module, if that was in mid-training
    stands_for: int = 0  # the leaves behind the value that it was made from
    first_use: Site | None = None
    first_call: Site | None = None  # the same with all of its frames, inside a library's model
    first_used_at: int = 0
    is_input: bool = False  # it was the data argument of a layer
    optimizers: list[Optimizer] = field(default_factory=list)
    frozen: Moment | None = None  # when it last stopped requiring a gradient
    thawed: Moment | None = None  # when it last began to require one
    unfrozen_at: int = 0  # when it was unfrozen, if it had never had a gradient before
    cast_at: Site | None = None  # where it was last given another dtype
    flagged_frozen: Site | None = None  # `requires_grad = False` on its module, which does nothing
    times_recreated: int = 0  # how many reached tensors from the same line it has replaced
    gradients: Streak = field(default_factory=Streak)
    nonzero_gradients: Streak = field(default_factory=Streak)
    has_moved: bool = False
    is_master: bool = False  # a flat tensor or a shard, which stands for what the model uses
    is_part: bool = False  # of a flat tensor; it has no tensor of its own
    is_taken: bool = False  # a framework takes its gradient away during backward
    is_released: bool = False  # a framework frees its memory between uses
    is_padded: bool = False  # nn.DataParallel gives it zeros where it has no gradient

    # The rest is about the recorded steps, and starts afresh when a guard records some more.
    gradient_at: int = 0  # when it was last given a `.grad`
    nonzero_at: int = 0  # when that was last not zero
    backwards: int = 0
    differentiated: bool = False  # it was asked for in `autograd.grad`
    grad_read: bool = False
    found_empty: Site | None = None  # where the program looked at its `.grad`, and that was None
    unreadable: bool = False  # its gradient is of a kind that can't be measured
    updated: bool = False
    share_moved: float | None = None  # of a 16-bit leaf's elements that had a gradient
    masked_at: Site | None = None  # where part of its gradient is zeroed under weight decay
    discarded: int = 0  # how often its gradient was cleared unused
    cleared_at: Site | None = None
    assigned_at: Site | None = None  # where the program put a gradient of its own into `.grad`
    lost_update: Site | None = None  # where an update was computed out of place
    norms: list[float | None] = field(default_factory=list)

    @property
    def bit(self) -> int:
        """Not stored, because the bits of n leaves would take n * n / 16 bytes."""
        return 1 << self.index

    @property
    def reached(self) -> bool:
        return self.gradient_at > 0

    def start_afresh(self) -> None:
        self.gradient_at = self.nonzero_at = self.backwards = self.discarded = 0
        self.differentiated = self.grad_read = self.updated = False
        self.found_empty = None
        self.share_moved = self.masked_at = self.cleared_at = self.lost_update = None
        self.assigned_at = None
        self.norms = []


def bits(leaves: Iterable[Leaf]) -> int:
    return union(1 << leaf.index for leaf in leaves)


def union(masks: Iterable[int]) -> int:
    total = 0
    for mask in masks:
        total |= mask
    return total


class Mixture(NamedTuple):
    """Gradients from two lines that lay in the same `.grad`s when a step applied them."""

    first: Backward
    second: Backward
    first_was_applied: bool  # by another optimizer, before the second ran
    cleared_between: int  # the leaves whose gradients were cleared between the two


@dataclass(eq=False)
class Step:
    """One call of an optimizer's `step`. The first of its kind stands for all that look the same.

    Each mask is a set of the optimizer's leaves.
    """

    site: Site
    number: int
    last: int = 0  # the number of the latest of its kind
    count: int = 1
    trainable: int = 0
    present: int = 0  # has a gradient
    fresh: int = 0  # has one that this optimizer has not applied before
    non_finite: int = 0
    uncleared: int = 0  # has a new one, on top of one that this optimizer has applied
    uncleared_at: Site | None = None  # the backward that added to it
    twice: int = 0  # has the very gradient that another optimizer has just applied
    applied_by: Optimizer | None = None  # that other one
    mixtures: dict[Mixture, int] = field(default_factory=dict)
    replaced: int = 0  # took another's place after the backward, and so has no gradient
    zero_rate: int = 0
    scaled: int = 0  # has one that is still multiplied by a GradScaler's scale
    early: bool = False  # it came between a forward pass and its backward
    skipped: bool = False  # by a GradScaler
    switched_off: Site | None = None  # where gradients were turned off, if they still are

    @property
    def kind(self) -> tuple[object, ...]:
        own = ("number", "last", "count")
        return tuple(value for name, value in vars(self).items() if name not in own)


@dataclass(eq=False)
class Optimizer:
    """A `torch.optim.Optimizer`, and what its steps did."""

    kind: str
    is_builtin: bool  # one of PyTorch's own, so what it does with a gradient is known
    made: Site | None
    born: int
    leaves: int = 0
    holds: int = 0  # those that it had when it was last looked at
    listed_twice: int = 0
    sharing_memory: int = 0  # leaves that are one tensor under several names
    is_linear: bool = False  # plain SGD: applying two gradients is applying their sum
    in_backward: bool = False  # it steps from a hook, as each gradient is ready
    is_alive: bool = True
    package: str = ""  # that defines its class
    ranks: int = 1  # among which its leaves may be sharded
    replaces: bool = False  # its line had made another, which has stepped
    stepped_at: Site | None = None  # the line of its latest step
    calls: int = 0
    earlier_calls: int = 0  # before the recorded steps
    first_call_at: int = 0
    steps: list[Step] = field(default_factory=list)
    skips: int = 0
    skips_in_a_row: int = 0
    zero_rate_since: int = 0  # the step from which all of its rates have been 0
    rates: tuple[float, float] = (0.0, 0.0)  # the largest, at its first and at its latest step

    @property
    def count(self) -> int:
        return self.calls - self.skips

    @property
    def has_stepped(self) -> bool:
        return bool(self.steps or self.earlier_calls)

    @property
    def trained(self) -> int:
        """The leaves that required a gradient when it stepped."""
        return union(step.trainable for step in self.steps)

    @property
    def latest(self) -> Step:
        return max(self.steps, key=lambda step: step.last)

    def add(self, step: Step) -> None:
        step.last, kind, self.stepped_at = step.number, step.kind, step.site
        known = next((each for each in reversed(self.steps) if each.kind == kind), None)
        if known is None and len(self.steps) < _MOST_KINDS:
            self.steps.append(step)
            return
        known = known or self.steps[-1]
        known.trainable |= step.trainable
        known.present |= step.present
        known.count += 1
        known.last = step.number

    def note_rates(self, rates: Iterable[float | None], step: int) -> None:
        """None stands for a group that has no rate."""
        largest = max((1.0 if rate is None else abs(rate) for rate in rates), default=1.0)
        self.zero_rate_since = 0 if largest else self.zero_rate_since or step
        self.rates = (self.rates[0] if self.steps else largest, largest)

    def start_afresh(self) -> None:
        self.earlier_calls += self.calls
        self.calls = self.skips = self.first_call_at = 0
        self.steps = []


@dataclass(eq=False)
class Clip:
    """Every clipping of gradients from one line. The counts are of steps."""

    site: Site
    step: int
    limit: float | None  # None if the clipping is written by hand
    leaves: int = 0
    given_tensors: bool = False
    given_nothing: int = 0
    applied: int = 0  # a step then applied what it had clipped
    read: int = 0  # the program took what it had clipped, as for each example in private training
    too_late: int = 0  # the gradients had been applied
    too_early: int = 0  # there were none
    cleared_unused: int = 0
    still_scaled: int = 0  # the loss scale had not been taken out
