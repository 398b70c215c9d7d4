"""How a value that was cut comes back into a graph. That says more than the cut itself does."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, auto

from gradproof.trace import optable
from gradproof.trace.records import Backward, Cut, CutKind, Value

_LINEAR = optable.SUMS | optable.JOINS | optable.REDUCTIONS | optable.RESHAPES | {"neg"}
_MIXERS = optable.SUMS | optable.JOINS | {"setitem", "copy", "index_put", "lerp"}
_COMPARERS = optable.LOSSES | optable.MAGNITUDES


class Role(Enum):
    TERM = auto()  # added to the loss, where a constant changes no gradient
    SHIFT = auto()  # cancels against its own source, as in `x + (q - x).detach()`
    TARGET = auto()
    LOSS_WEIGHT = auto()
    FACTOR = auto()  # scales something on its way to being compared or transformed
    MIXED = auto()  # added or joined to a live activation
    INPUT = auto()  # what a layer starts from
    OTHER = auto()  # an index, a mask, a bound


@dataclass(frozen=True)
class CutUse:
    cut: Cut
    role: Role
    backward: Backward
    operand: Value  # the value that carries the cut
    consumer: Value | None  # None if it is the loss itself
    feeds_layers: bool = False

    @property
    def carried(self) -> bool:
        return self.cut.key in self.backward.carried


def entries_of(backward: Backward, trained: int, snippet: bool) -> Iterator[CutUse]:
    """Every entry of a cut into one graph. `trained` are the leaves that use its gradient."""
    if not any(root.cuts for root in backward.roots):
        return
    chain, terms = split_loss(backward, trained, snippet)
    dead = {(consumer, term) for consumer, term in terms if not term.leaves & trained}
    for consumer, term in dead:
        for cut in term.cuts:
            offsets = consumer is not None and _may_offset(cut, term, consumer)
            role = Role.SHIFT if offsets and _cancels(cut, term, chain) else Role.TERM
            yield CutUse(cut, role, backward, term, consumer)
    yield from _uses_inside(backward, dead)


def _uses_inside(backward: Backward, dead: set[tuple[Value | None, Value]]) -> Iterator[CutUse]:
    """The entries into the live part of the graph, as opposed to the `dead` terms of its loss."""
    consumers = consumers_of(backward)
    layers_after, compared = _what_follows(backward, consumers)
    inside_dead = _only_behind(backward, dead)
    for value in backward.values:
        for operand in value.inputs if value.cuts and value not in inside_dead else ():
            restarts = not operand.in_graph or (operand.leaf and not operand.leaf.optimizers)
            if operand.cuts and restarts and (value, operand) not in dead:
                deep = value in layers_after or has_weights(value)
                for cut in operand.cuts:
                    role = _role(cut, operand, value, consumers, deep or value in compared)
                    yield CutUse(cut, role, backward, operand, value, deep)


def _what_follows(
    backward: Backward, consumers: dict[Value, list[Value]]
) -> tuple[set[Value], set[Value]]:
    """The values that go on into a layer, and those that go on to be compared."""
    layers_after: set[Value] = set()
    compared: set[Value] = set()
    for value in backward.values:
        after = consumers.get(value, ())
        if any(each in layers_after or has_weights(each) for each in after):
            layers_after.add(value)
        if any(each in compared or each.op in _COMPARERS for each in after):
            compared.add(value)
    return layers_after, compared


def consumers_of(backward: Backward) -> dict[Value, list[Value]]:
    consumers: dict[Value, list[Value]] = {}
    for value in backward.values:
        for source in value.inputs:
            consumers.setdefault(source, []).append(value)
    return consumers


def split_loss(
    backward: Backward, trained: int, snippet: bool = False
) -> tuple[set[Value], list[tuple[Value | None, Value]]]:
    """The values in which the loss is linear, and its terms as (consumer, term)."""
    chain: set[Value] = set()
    terms: list[tuple[Value | None, Value]] = []
    pending: list[tuple[Value | None, Value]] = [
        (None, root) for root in backward.roots if root.scalar or snippet or not root.in_graph
    ]
    while pending:
        consumer, value = pending.pop()
        parts = summands(value) if value.leaves & trained else []
        if not parts:
            terms.append((consumer, value))
        elif value not in chain:
            pending += [(value, part) for part in parts]
        chain.add(value)
    return chain, terms


def summands(value: Value) -> list[Value]:
    if value.op in _LINEAR:
        return list(value.inputs)
    live = [source for source in value.inputs if source.in_graph]
    weights = [source for source in value.inputs if not source.in_graph]
    if len(live) == 1 and (value.op == "mul" or (value.op == "div" and value.inputs[0].in_graph)):
        if all(weight.scalar or not weight.cuts for weight in weights):
            return live
    return []


def _only_behind(backward: Backward, dead: set[tuple[Value | None, Value]]) -> set[Value]:
    """The live values that lead to dead terms and nowhere else."""
    needed = {root for root in backward.roots if (None, root) not in dead}
    for value in backward.values:
        if value in needed:
            needed.update(source for source in value.inputs if (value, source) not in dead)
    return set(backward.values) - needed


def _may_offset(cut: Cut, operand: Value, consumer: Value) -> bool:
    """`x + f(x)` with `f` in NumPy is a residual branch: nothing was subtracted from it."""
    is_branch = cut.kind is CutKind.NUMPY and operand.op in optable.CONSTRUCTORS
    is_branch |= cut.kind is CutKind.POINTER
    return consumer.op == "sub" or (consumer.op == "add" and not is_branch)


def _cancels(cut: Cut, term: Value, chain: set[Value]) -> bool:
    """Is the constant there to offset a live value, rather than to be minimised?"""
    return any(
        value.serial in cut.near and value.in_graph and (value.scalar or not term.scalar)
        for value in chain
        if value is not term
    )


def has_weights(value: Value) -> bool:
    return value.op in optable.LAYERS or (
        value.op in optable.PRODUCTS
        and any(
            source.leaf and source.leaf.is_parameter and not source.scalar
            for source in value.inputs
        )
    )


def _role(
    cut: Cut, operand: Value, value: Value, consumers: dict[Value, list[Value]], goes_on: bool
) -> Role:
    others = [source for source in value.inputs if source.in_graph and source is not operand]
    after = consumers.get(value, [])
    if cut.kind is CutKind.DISCRETE:
        return Role.INPUT if has_weights(value) and operand is value.inputs[0] else Role.OTHER
    if value.op in optable.LOSSES and others:
        return Role.TARGET
    if value.op in optable.SUMS and (role := _role_in_sum(cut, operand, value, others, after)):
        return role
    if value.op in optable.SCALINGS and others:
        return Role.FACTOR if goes_on else Role.LOSS_WEIGHT
    if value.op in _MIXERS and others:
        return Role.MIXED
    if has_weights(value) or not others:
        return Role.INPUT
    return Role.FACTOR if value.op in optable.PRODUCTS else Role.OTHER


def _role_in_sum(
    cut: Cut, operand: Value, value: Value, others: list[Value], after: list[Value]
) -> Role | None:
    """None if it is merely added."""
    if value.op == "sub" and any(takes_size(each) for each in after):
        return Role.TARGET
    beside = others + [
        source for each in after if each.op in optable.SUMS for source in each.inputs
    ]
    if _may_offset(cut, operand, value) and any(source.serial in cut.near for source in beside):
        return Role.SHIFT
    return None


def takes_size(value: Value) -> bool:
    """Does it take the size of a difference?"""
    squares = value.op == "mul" and len(set(value.inputs)) < len(value.inputs)
    return squares or value.op in optable.MAGNITUDES
