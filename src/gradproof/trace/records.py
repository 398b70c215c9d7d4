"""What watching records, as plain data. Capture writes it and rules read it.

A set of leaves is an int with one bit per leaf, so "which parameters are behind this value?"
costs one `|` per operation. Time is a serial number that all records share.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from enum import Enum, auto
from operator import attrgetter
from typing import Any, NamedTuple, TypeVar, cast

from gradproof.source.sites import Site
from gradproof.trace.training import Clip, Leaf, Optimizer, Step, union

CHECK_FAILED = "this check failed, which is a bug in gradproof"


class CutKind(Enum):
    """How a value left autograd."""

    DETACH = auto()
    NO_GRAD = auto()
    DATA = auto()
    ITEM = auto()  # .item(), .tolist(), float()
    MATH = auto()  # turned into a float without being asked, as by math.exp
    NUMPY = auto()
    CONSTRUCTOR = auto()
    REWRAP = auto()
    COPY = auto()
    SAMPLE = auto()
    GRAD = auto()  # autograd.grad without create_graph
    FUNCTION = auto()  # an autograd.Function, or a checkpoint, with no input that needs a gradient
    LEAKED = auto()  # made inside a reentrant checkpoint, and not among its outputs
    POINTER = auto()  # written by native code, through `data_ptr()`
    COLLECTIVE = auto()  # sent to other ranks, as by `all_gather`
    OPERATION = auto()  # an operation without a derivative
    DISCRETE = auto()


# The cuts that say "stop the gradient here".
STATED = (CutKind.DETACH, CutKind.NO_GRAD, CutKind.DATA)


class Cut(NamedTuple):
    """A place where gradient stops. Every value computed from there on carries it."""

    site: Site
    kind: CutKind
    op: str
    leaves: int  # the leaves behind it
    born: int  # when the value that left was computed
    near: frozenset[int] = frozenset()  # the serials of that value and its closest ancestors
    doubtful: bool = False  # enough to explain a starved parameter, but no evidence by itself

    @property
    def key(self) -> tuple[Site, CutKind]:
        return self.site, self.kind


class Broadcast(NamedTuple):
    """A column that met a flat vector of the same length, and what became of the square."""

    site: Site
    op: str
    left: tuple[int, ...]
    right: tuple[int, ...]
    result: tuple[int, ...]
    axis_was_added: bool  # the program gave the column its extra axis itself
    same_source: bool  # one operand is the other, reshaped
    has_constant: bool  # one operand is in no graph
    then: tuple[str, ...] = ()  # the first operations that were applied to the square


class Comparison(NamedTuple):
    """A loss, or a difference, of two tensors that are in no graph."""

    site: Site
    is_measured: bool  # by a loss function, or by the size of the difference
    one_sided: bool  # just one of the two comes from weights, which are frozen


class Value:
    """A tensor at one moment, and the operation that made it.

    Only values that autograd follows link to their inputs, so the trace holds on to no more
    history than autograd does. Defaults stand in the class, which makes an instance cheap.
    """

    in_graph = False
    is_placed = True  # False under a guard, for a node whose line is not known
    inputs: tuple[Value, ...] = ()
    leaves = 0
    cuts: tuple[Cut, ...] = ()
    depth = 0
    leaf: Leaf | None = None
    function = ""  # the name of the custom Function that made it
    via_data = False  # shares memory through `.data`, so autograd can't see writes to it
    from_gradient = False
    gradient_of: Leaf | None = None  # it is this leaf's `.grad`, or a view of that
    from_weights = False  # a constant that was computed from a frozen leaf
    constant_by_shape = False  # like a softmax over one element
    axis_was_added = False  # by `unsqueeze`, or the like
    broadcasts: tuple[Broadcast, ...] = ()
    comparison: Comparison | None = None
    extremes: tuple[float, float] | None = None  # (lowest, highest), where they were needed
    risky_sources: tuple[Value, ...] = ()  # for a constant: the last logs, divisions... behind it
    overwritten: Write | None = None
    factor = 1.0  # the number by which it multiplies, where that was needed
    looked_at = False  # the program took its number, or computed with it outside autograd
    first_backward = 0  # when a backward pass first went through it
    freed_by: tuple[int, Backward] | None = None  # when, and by which kind of pass

    def __init__(self, serial: int, op: str, site: Site, scalar: bool) -> None:
        self.serial = serial
        self.op = op
        self.site = site
        self.scalar = scalar

    @property
    def name(self) -> str:
        """What the user would call the operation."""
        return self.function or ("an unseen operation" if self.op.startswith("<") else self.op)

    def edge(self, source: Value) -> Edge:
        """What stays the same, from step to step, about the link to an input."""
        return self.site, self.op, source.leaves


class LeafValue(Value):
    """The value of a leaf."""

    leaf: Leaf

    @property
    def leaves(self) -> int:  # type: ignore[override]
        return 1 << self.leaf.index if self.in_graph else 0


Edge = tuple[Site, str, int]


@dataclass(eq=False)
class Write:
    """A change to a tensor's memory."""

    serial: int
    site: Site
    op: str
    tracked: bool = False  # autograd recorded it as an operation
    versioned: bool = True  # autograd will notice it
    cuts: tuple[Cut, ...] = ()
    region: Any = None  # (size, stride, offset), if known
    only: int | None = None  # for `.data = ...`: the one tensor that it changes
    of_view: bool = False
    step: int = 0
    changed: bool = True  # unless its digests before and after were equal
    made_by: tuple[str, ...] = ()  # the operations that made what was written
    fill: float | None = None  # the number that was written, if it was one
    in_function: bool = False  # inside a custom Function's forward
    on_constant: bool = False  # `.data = ...` on a tensor that is in no graph


@dataclass(eq=False)
class Backward:
    """One shape of backward pass. The first of its kind stands for all that look the same."""

    serial: int
    site: Site
    roots: list[Value]
    values: list[Value]  # the live values behind the roots, newest first
    accumulates: bool  # `backward`, as opposed to `autograd.grad`
    carried: frozenset[tuple[Site, CutKind]]  # cuts whose values belong to an earlier step
    step: int = 0
    last_at: int = 0  # when the latest of its kind ran
    scaled: bool = False  # by a GradScaler
    shrunk: int = 0  # the leaves whose gradient was unscaled, though this pass was not scaled
    reached: int = 0
    used: int = 0  # the leaves whose gradient from here was applied or read
    applied: int = 0  # those of them that a step took
    count: int = 0
    wasted: int = 0  # how many of those had all their gradients cleared unused
    wasted_at: Site | None = None


@dataclass(frozen=True)
class Overwrite:
    """A write that autograd refused, or one that spoiled a value which backward needs."""

    write: Write | None
    site: Site  # of the write, or of the backward that raised if the write was not seen
    needed_by: Value | None = None
    error: str = ""  # empty if PyTorch noticed nothing
    step: int = 0


@dataclass(frozen=True)
class Reuse:
    """A backward pass through a graph that an earlier one had freed."""

    backward: Backward
    freed_at: int = 0
    earlier: Backward | None = None
    carried: Value | None = None
    used_again: Value | None = None


@dataclass
class NonFinite:
    """A backward pass that left NaN or inf on a leaf."""

    backward: Backward
    leaves: int
    nan_source: Value | None  # the first operation whose backward returned one
    since: int  # when the pass before it ended
    nan: bool = False  # as opposed to inf
    count: int = 0  # of bad elements, out of `size`; 0 if unknown
    size: int = 0
    operands: tuple[float, ...] = ()  # some of the nan_source's inputs at those elements
    from_finite: bool = False  # the gradient that came into the nan_source was finite
    masked: bool = False  # and it was zero at every bad element
    step: int = 0
    last_at: int = 0  # when the latest such pass ran
    passes: int = 0  # how many there were
    skipped_since: int = 0  # the passes since, if the program has not stepped again
    is_reconstructed: bool = False  # by a guard, from a step that was not recorded


class Raised(NamedTuple):
    """An error of autograd's."""

    text: str
    site: Site  # where it was raised
    step: int
    cause: Site | None = None  # the line that made the tensor, or the node, that it is about
    switch: Site | None = None  # where gradients had been turned off


class NonFiniteWeights(NamedTuple):
    """A step that found finite weights and gradients, and left NaN or inf."""

    optimizer: Optimizer
    site: Site
    step: int
    leaves: int


@dataclass(eq=False)
class Scalar:
    """A line that computes a single number with a history, as a loss is."""

    site: Site  # with its callers
    samples: list[tuple[int, Value]]  # its first few results, with their steps
    last_step: int


@dataclass(eq=False)
class Difference:
    """A line that subtracts, or compares, two values that come from the same leaves."""

    value: Value
    zero_steps: set[int] = field(default_factory=set)
    was_nonzero: bool = False


Record = TypeVar("Record")


class Records:
    """What the checks have measured: one object of each type, made when it is first asked for."""

    def __init__(self) -> None:
        self._by_type: dict[type, object] = {}

    def __getitem__(self, kind: type[Record]) -> Record:
        if kind not in self._by_type:
            self._by_type[kind] = kind()
        return cast(Record, self._by_type[kind])


@dataclass
class Trace:
    """All that one process has recorded. It can be pickled."""

    clock: int = 0
    run_records: Records = field(default_factory=Records)
    leaves: list[Leaf] = field(default_factory=list)
    optimizers: list[Optimizer] = field(default_factory=list)
    rounds: int = 0  # steps, where those of several optimizers that take turns count once
    stepped_this_round: set[Optimizer] = field(default_factory=set)
    running_step: int = 0  # its number, while an optimizer's `step` runs, perhaps with a closure
    last_step: int = 0  # when any optimizer last stepped
    last_backward: int = 0
    earlier_passes: int = 0  # backward passes before the recorded steps
    switched_off: Site | None = None  # the last `set_grad_enabled(False)` in the user's code
    inference_entered: Site | None = None  # the last `inference_mode()`
    unobserved: dict[str, None] = field(default_factory=dict)  # an ordered set
    compiled: bool = False  # some code ran under torch.compile, out of sight
    whole_script: bool = False  # a program ran, so it is fair to expect updates
    snippet: bool = False  # `check` ran, and took the output for a loss
    is_test: bool = False  # a test ran, which may break gradients in order to see them break
    checked: int = 0  # the leaves that `check` expects to get a gradient
    cut_short: bool = False  # watching ended before the code did
    has_waited: bool = False  # it went on for long, in case a warm-up would end
    awaited: str = ""  # what a check would like to see before watching ends
    gave_up: str = ""  # why recording had to end
    crash: str = ""  # the exception that ended the code
    updates_by_hand: bool = False  # of leaves that an optimizer holds

    # The rest is about the recorded steps, and starts afresh when a guard records some more.
    first_step: int = 1
    window_records: Records = field(default_factory=Records)
    # Of a step whose graph a guard had met, unrecorded: the step in which it first did.
    met_before: dict[int, int] = field(default_factory=dict)
    last_forward: int = 0
    backwards: list[Backward] = field(default_factory=list)
    backward_calls: int = 0
    helper_calls: int = 0  # those of them that `jacobian` and its like made
    cuts_reaching_loss: dict[tuple[Site, CutKind], Cut] = field(default_factory=dict)
    escapes: dict[Site, Cut] = field(default_factory=dict)  # to Python, in a forward pass
    # Of an escape and a line that the source links it to: did the number there ever change?
    follows_escape: dict[tuple[Site, Site], bool] = field(default_factory=dict)
    last_values: dict[int, Value] = field(default_factory=dict)  # by their leaves
    edges: dict[Edge, bool] = field(default_factory=dict)  # measured: was it ever non-zero?
    has_data_dependent_branch: bool = False  # a computed index or condition chose what ran
    by_hand: dict[Site, Step] = field(default_factory=dict)  # updates without an optimizer
    clips: dict[Site, Clip] = field(default_factory=dict)
    clipped_copies: dict[Site, int] = field(default_factory=dict)  # of these leaves' gradients
    scalars: dict[Site, Scalar] = field(default_factory=dict)
    differences: dict[Site, Difference] = field(default_factory=dict)
    overwrites: dict[Site, Overwrite] = field(default_factory=dict)
    reuses: dict[Site, Reuse] = field(default_factory=dict)
    non_finite: dict[Site, NonFinite] = field(default_factory=dict)
    non_finite_weights: list[NonFiniteWeights] = field(default_factory=list)
    raised: dict[Site, Raised] = field(default_factory=dict)
    non_leaves: dict[Site, Value] = field(default_factory=dict)  # treated as if they were leaves
    long_lived: dict[int, Value] = field(default_factory=dict)  # made once, from this one leaf
    # The last pass that raised for want of a graph; its `reached` are the leaves it asked for.
    failed_backward: list[Backward] = field(default_factory=list)
    ddp_error_site: Site | None = None  # where DistributedDataParallel missed a gradient

    @property
    def steps(self) -> int:
        """Those of the busiest optimizer; backward passes in a program that uses none.

        Optimizers that one line makes one after the other count as one.
        """
        busiest = max((optimizer.count for optimizer in self.optimizers), default=0)
        if len(self.optimizers) > 1:
            by_line: Counter[Site | None] = Counter()
            for optimizer in self.optimizers:
                by_line[optimizer.made] += optimizer.count if optimizer.replaces else 0
            busiest = max(busiest, max(by_line.values()) + any(by_line.values()))
        if busiest or (self.optimizers and not self.updates_by_hand):
            return busiest
        return self.backward_calls - self.helper_calls

    @property
    def step(self) -> int:
        """The number of the step that is under way, counted from 1."""
        if self.rounds or (self.optimizers and not self.updates_by_hand):
            return self.running_step or self.rounds + 1
        return self.earlier_passes + self.backward_calls - self.helper_calls + 1

    @property
    def spoiled(self) -> int:
        """The leaves that a step has made NaN or inf, or has given such a gradient."""
        steps = [step for each in self.optimizers for step in each.steps if not step.skipped]
        return union([*(s.non_finite for s in steps), *(s.leaves for s in self.non_finite_weights)])

    def count_step(self, optimizer: Optimizer) -> int:
        """The optimizer is about to step. Returns the number of that step."""
        is_next = optimizer in self.stepped_this_round or optimizer.born > self.last_step
        optimizer.replaces |= (
            bool(self.rounds) and optimizer.born > self.last_step and self._has_stepped(optimizer)
        )
        if is_next or not self.rounds:
            self.rounds += 1
            self.stepped_this_round.clear()
        self.stepped_this_round.add(optimizer)
        self.last_step, self.running_step = self.tick(), self.rounds
        return self.rounds

    def _has_stepped(self, new: Optimizer) -> bool:
        """Has another optimizer from the same line?"""
        earlier = (each for each in reversed(self.optimizers) if each is not new)
        return new.made is not None and any(e.made is new.made and e.has_stepped for e in earlier)

    def step_of(self, leaves: int) -> int:
        """The number of the step that will apply a gradient which these leaves get now."""
        waiting = (o for o in self.optimizers[-8:] if o not in self.stepped_this_round)
        joins = any(o.is_alive and o.leaves & leaves and o.born < self.last_step for o in waiting)
        return self.rounds if joins and self.rounds else self.step

    def start_afresh(self) -> None:
        """Forget the recorded steps, and keep what is known of the leaves and the optimizers."""
        self.earlier_passes += self.backward_calls - self.helper_calls
        fresh = vars(Trace())
        names = list(fresh)
        vars(self).update({name: fresh[name] for name in names[names.index("first_step") :]})
        self.first_step = self.step
        for record in (*self.leaves, *self.optimizers):
            record.start_afresh()  # type: ignore[attr-defined]
        self.optimizers = [optimizer for optimizer in self.optimizers if optimizer.is_alive]

    def __getstate__(self) -> tuple[list[Value], dict[str, Any]]:
        """Old values come first, so that pickle does not recurse along a deep graph."""
        ends = [value for b in (*self.backwards, *self.failed_backward) for value in b.roots]
        ends += [value for scalar in self.scalars.values() for _, value in scalar.samples]
        return behind([*ends, *self.last_values.values()])[::-1], vars(self)

    def __setstate__(self, state: tuple[list[Value], dict[str, Any]]) -> None:
        vars(self).update(state[1])

    def note_failure(self, subject: str, error: Exception) -> None:
        """List a check that has raised as not seen."""
        reason = f"{type(error).__name__}: {error}".splitlines()[0]
        self.unobserved[f"{subject}: {CHECK_FAILED} ({reason})"] = None

    def tick(self) -> int:
        self.clock += 1
        return self.clock

    def each(self, leaves: int) -> Iterator[Leaf]:
        while leaves:
            lowest = leaves & -leaves
            yield self.leaves[lowest.bit_length() - 1]
            leaves ^= lowest


def behind(roots: Iterable[Value]) -> list[Value]:
    """The values in a graph that lead to `roots`, with those roots, newest first."""
    found = {root for root in roots if root.in_graph}
    pending = list(found)
    for value in pending:
        for source in value.inputs:
            if source.in_graph and source not in found:
                found.add(source)
                pending.append(source)
    return sorted(pending, key=attrgetter("serial"), reverse=True)


def leaves_of(carriers: Iterable[Value | Cut]) -> int:
    leaves = 0
    for carrier in carriers:
        leaves |= carrier.leaves
    return leaves


MOST_CUTS = 32


def merge_cuts(older: tuple[Cut, ...], newer: tuple[Cut, ...]) -> tuple[Cut, ...]:
    """The cuts of both, one per line and kind, so that loops don't make the list grow."""
    if not older or older is newer:
        return newer
    if len(older) == len(newer) == 1 and older[0] is newer[0]:
        return newer
    merged = {cut[:2]: cut for cut in older}
    for cut in newer:
        other = merged.get(cut[:2])
        if other is not None and other is not cut:
            latest = cut if cut.born >= other.born else other
            doubtful = cut.doubtful and other.doubtful
            cut = latest._replace(leaves=cut.leaves | other.leaves, doubtful=doubtful)
        merged[cut[:2]] = cut
    return tuple(merged.values())[-MOST_CUTS:]
