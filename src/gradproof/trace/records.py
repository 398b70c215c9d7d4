"""What watching records, as plain data. Capture writes it and rules read it.

A set of leaves is an int with one bit per leaf, so "which parameters are behind this value?"
costs one `|` per operation. Time is a serial number that all records share.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, NamedTuple

from gradproof.source.sites import Instruction, Site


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
    site: Site
    op: str
    left: tuple[int, ...]
    right: tuple[int, ...]
    result: tuple[int, ...]


@dataclass(eq=False, repr=False, slots=True)
class Value:
    """A tensor at one moment, and the operation that made it.

    Only live values (those autograd follows) link to their inputs, so the trace holds on to no
    more history than autograd does.
    """

    serial: int
    op: str
    site: Site
    scalar: bool
    in_graph: bool = False
    inputs: tuple[Value, ...] = ()
    leaves: int = 0
    cuts: tuple[Cut, ...] = ()
    depth: int = 0
    leaf: Leaf | None = None
    via_data: bool = False  # shares memory through `.data`, so autograd can't see writes to it
    from_gradient: bool = False
    constant_by_shape: bool = False  # constant by its shape, like a softmax over one element
    shaped: Site | None = None  # the unsqueeze, or the like, that gave it an axis of size 1
    broadcast: Broadcast | None = None
    extremes: Any = None  # (lowest, highest) if measured; device tensors until they are needed
    not_finite: bool = False  # known at once on the CPU only
    operands: tuple[float, ...] = ()  # some finite inputs at which the result was not finite
    has_non_finite_input: bool = (
        False  # an input is not finite, so even a tame operation is measured
    )
    non_finite_origin: Value | None = None  # for a constant: where it became non-finite
    overwritten: Write | None = None
    first_backward: int = 0  # when a backward pass first went through it
    freed_by: tuple[int, Backward] | None = None  # when, and by which kind of pass

    def edge(self, source: Value) -> Edge:
        """What stays the same, from step to step, about the link to an input."""
        return self.site, self.op, source.leaves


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
    version: int = 0  # the tensor's, afterwards
    size: int = 0
    benign: bool = False  # the kind of write that is usually meant


@dataclass(eq=False)
class Model:
    """An outermost module, under the name of the variable that holds it."""

    name: str


@dataclass(eq=False, slots=True)
class Leaf:
    """A parameter, or another tensor at which gradients end."""

    bit: int
    shape: tuple[int, ...]
    is_parameter: bool
    trainable: bool
    made: Site | None  # None if it is older than the watch
    born: int
    name: str = ""
    model: Model | None = None
    unregistered_attribute: str = ""  # the attribute that hides it from `.parameters()`, if any
    in_eval: bool = False
    from_library: bool = False  # some module around it is an installed library's
    loaded: bool = False  # its values came from elsewhere, not from an initialiser
    first_use: Site | None = None
    first_used_at: int = 0
    is_input: bool = False  # it was the data argument of a layer
    optimizers: list[Optimizer] = field(default_factory=list)
    reached: bool = False  # it was given a `.grad`
    differentiated: bool = False  # it was asked for in `autograd.grad`
    backwards: int = 0
    last_backward: int = 0
    unfrozen_at: int = 0  # when it was unfrozen, if it had never had a gradient before
    times_recreated: int = 0  # how many reached tensors from the same line it has replaced
    nonzero: bool = False
    grad_read: bool = False
    updated: bool = False
    stepped_non_finite: bool = False
    discarded: int = 0  # how often its gradient was cleared unused
    cleared_at: Site | None = None
    lost_update: Site | None = None  # where an update was computed out of place
    norms: list[float | None] = field(default_factory=list)


@dataclass(eq=False)
class Step:
    """Every call of one optimizer's `step` from one line."""

    site: Site
    count: int = 0
    empty: int = 0  # no parameter had a gradient
    early: int = 0  # and it came between a forward pass and its backward
    repeated: int = 0  # nothing was new since the step before
    uncleared: int = 0  # new gradients lay on top of ones that it had already applied
    uncleared_leaves: int = 0
    # Gradients that a backward for another optimizer left behind: how often, and on what.
    from_other_loss: dict[Backward, tuple[int, int]] = field(default_factory=dict)
    uncleared_at: Site | None = None  # the backward that added to them


@dataclass(eq=False)
class Optimizer:
    kind: str
    made: Site | None
    born: int
    leaves: int = 0
    trained: int = 0  # those that required a gradient when it stepped
    steps: dict[Site, Step] = field(default_factory=dict)

    @property
    def count(self) -> int:
        return sum(step.count for step in self.steps.values())


@dataclass(eq=False)
class Backward:
    """One shape of backward pass. The first of its kind stands for all that look the same."""

    serial: int
    site: Site
    roots: list[Value]
    values: list[Value]  # the live values behind the roots, newest first
    accumulates: bool  # `backward`, as opposed to `autograd.grad`
    carried: frozenset[tuple[Site, CutKind]]  # cuts whose values belong to an earlier step
    reached: int = 0
    used: int = 0  # the leaves whose gradient from here was applied or read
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


@dataclass(frozen=True)
class Reuse:
    """A backward pass through a graph that an earlier one had freed."""

    backward: Backward
    freed_at: int = 0
    earlier: Backward | None = None
    carried: Value | None = None
    used_again: Value | None = None


@dataclass(frozen=True)
class NonFinite:
    """A backward pass that left NaN or inf on a leaf."""

    backward: Backward
    leaves: int
    maker: Value | None  # the first operation whose backward returned one
    since: int  # when the pass before it ended
    nan: bool = False  # as opposed to inf
    count: int = 0  # of bad elements, out of `size`; 0 if unknown
    size: int = 0
    operands: tuple[float, ...] = ()  # some of the maker's inputs at those elements
    from_finite: bool = False  # the gradient that came into the maker was finite
    masked: bool = False  # and it was zero at every bad element


@dataclass(frozen=True)
class Mismatch:
    """How a custom backward's gradient for one argument differs from the forward's slope."""

    place: int  # of the argument
    measured: float  # along one direction
    claimed: float
    gap: float  # over all directions, relative to the larger of the two
    factor: float | None  # set if the backward is off by one constant factor
    is_flat: bool  # the forward is piecewise constant
    is_smooth: bool  # it has no kinks or jumps nearby
    is_identity: bool
    is_absent: bool  # the backward gives None, or zeros
    passes_through: bool  # it returns the gradient that it is given
    ignores_upstream: bool
    is_linear: bool  # in the gradient that it is given


@dataclass(frozen=True)
class Derivative:
    """A custom backward that disagrees with its forward."""

    function: str
    backward: tuple[Instruction, ...]  # every instruction of the backward method
    site: Site
    argument: str
    mismatch: Mismatch


@dataclass
class Trace:
    clock: int = 0
    leaves: list[Leaf] = field(default_factory=list)
    optimizers: list[Optimizer] = field(default_factory=list)
    backwards: list[Backward] = field(default_factory=list)
    backward_calls: int = 0
    helper_calls: int = 0  # those of them that `jacobian` and its like made
    updates_by_hand: bool = False
    names_optimizer: bool = False  # the source does, so one is probably still to come
    last_backward: int = 0
    last_forward: int = 0
    cuts_reaching_loss: dict[tuple[Site, CutKind], Cut] = field(
        default_factory=dict
    )  # cuts that reach a loss
    escapes: dict[Site, Cut] = field(default_factory=dict)  # to Python, in a forward pass
    last_values: dict[int, tuple[int, Site]] = field(default_factory=dict)  # by their leaves
    edges: dict[Edge, bool] = field(default_factory=dict)  # measured: was it ever non-zero?
    switched_off: Site | None = None  # the last `set_grad_enabled(False)` in the user's code
    has_flat: bool = False  # some live value was `flat`
    has_data_dependent_branch: bool = False  # a computed index or condition chose what ran
    by_hand: dict[Site, Step] = field(default_factory=dict)  # updates without an optimizer
    overwrites: dict[Site, Overwrite] = field(default_factory=dict)
    reuses: dict[Site, Reuse] = field(default_factory=dict)
    non_finite: dict[Site, NonFinite] = field(default_factory=dict)
    derivatives: list[Derivative] = field(default_factory=list)
    non_leaves: dict[Site, Value] = field(default_factory=dict)  # treated as if they were leaves
    long_lived: dict[int, Value] = field(default_factory=dict)  # made once, from this one leaf
    # The last pass that raised for want of a graph; its `reached` are the leaves it asked for.
    failed_backward: list[Backward] = field(default_factory=list)
    ddp_error_site: Site | None = None  # where DistributedDataParallel missed a gradient
    unobserved: dict[str, None] = field(default_factory=dict)  # an ordered set
    compiled: bool = False  # some code ran under torch.compile, out of sight
    whole_script: bool = False  # a program ran, so it is fair to expect updates
    snippet: bool = False  # `check` ran, and took the output for a loss
    checked: int = 0  # the leaves that `check` expects to get a gradient
    cut_short: bool = False  # watching ended before the code did
    crash: str = ""  # the exception that ended it

    @property
    def steps(self) -> int:
        """Those of the busiest optimizer; backward passes in a program that uses none."""
        busiest = max((optimizer.count for optimizer in self.optimizers), default=0)
        if busiest or (self.optimizers and not self.updates_by_hand):
            return busiest
        return self.backward_calls - self.helper_calls

    def tick(self) -> int:
        self.clock += 1
        return self.clock

    def each(self, leaves: int) -> Iterator[Leaf]:
        while leaves:
            lowest = leaves & -leaves
            yield self.leaves[lowest.bit_length() - 1]
            leaves ^= lowest


def bits(leaves: Iterable[Leaf]) -> int:
    return sum(leaf.bit for leaf in leaves)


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
    merged = {cut[:2]: cut for cut in older}
    for cut in newer:
        twin = merged.get(cut[:2])
        if twin is not None and twin is not cut:
            latest = cut if cut.born >= twin.born else twin
            doubtful = cut.doubtful and twin.doubtful
            cut = latest._replace(leaves=cut.leaves | twin.leaves, doubtful=doubtful)
        merged[cut[:2]] = cut
    return tuple(merged.values())[-MOST_CUTS:]
