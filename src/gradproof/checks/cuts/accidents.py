"""The signs that a cut which starves nothing is an accident all the same."""

from __future__ import annotations

import math

from gradproof.analysis.cut_uses import CutUse, Role, consumers_of, has_weights
from gradproof.analysis.facts import Analysis
from gradproof.checks.cuts.records import CutSources
from gradproof.trace import optable
from gradproof.trace.records import STATED, Cut, CutKind


def dead_terms(entries: list[CutUse], all_entries: list[CutUse]) -> list[CutUse]:
    """The entries in which the value only adds a constant to the loss."""
    terms = [entry for entry in entries if entry.role is Role.TERM and not _is_log_ratio(entry)]
    terms = [entry for entry in terms if not _is_support(entry.cut)]
    # The constant half of a divergence, or a log-sum-exp's shift, also takes part elsewhere.
    reused = {entry.backward for entry in all_entries if entry.role is not Role.TERM}
    return [entry for entry in terms if entry.backward not in reused]


def _is_support(cut: Cut) -> bool:
    """A flat density, such as a uniform prior, depends on the value only through its bounds."""
    frames = (*cut.site.library, cut.site.instruction)
    in_density = any(frame.function == "log_prob" for frame in frames)  # `Distribution`'s method
    return in_density and cut.kind is CutKind.DISCRETE


def _is_log_ratio(entry: CutUse) -> bool:
    """`new - old`, where both are the same quantity of the same model."""
    if entry.consumer is None or entry.consumer.op != "sub" or entry.cut.kind not in STATED:
        return False
    return any(
        other.in_graph
        and other.leaves == entry.cut.leaves
        and entry.operand.op in (other.op, "detach")
        for other in entry.consumer.inputs
        if not entry.operand.scalar
    )


def is_accident(
    analysis: Analysis, cut: Cut, entries: list[CutUse], all_entries: list[CutUse]
) -> bool:
    """Is this a way out, and a way back, that correct programs don't take?"""
    roles = {entry.role for entry in all_entries}
    if cut.kind is CutKind.GRAD:  # a derivative of the output is itself trained, as in a PINN
        is_residual = bool(roles & {Role.MIXED, Role.TARGET, Role.FACTOR})
        is_attack = any(entry.feeds_layers for entry in all_entries)
        return cut.op == optable.INPUT_GRADIENT and is_residual and not is_attack
    entries = [entry for entry in entries if not entry.operand.from_gradient]
    if not entries or cut.kind is CutKind.DISCRETE:
        return False
    if cut.kind is CutKind.COLLECTIVE:
        return any(map(_is_used_as_activation, entries))
    if cut.kind is CutKind.SAMPLE or _is_unused_draw(analysis, entries):
        goes_on = any(e.role in (Role.INPUT, Role.TERM) or e.feeds_layers for e in entries)
        return goes_on and not _is_scored(all_entries)
    if cut.kind in (CutKind.POINTER, CutKind.LEAKED):
        return bool(roles - {Role.TARGET, Role.LOSS_WEIGHT})
    if Role.TARGET in roles:
        return False
    if analysis.trace.run_records[CutSources].idle_behind(cut.site.instruction):
        return True
    if any(_is_dead_end(entry) or _is_skip_connection(entry) for entry in entries):
        return True
    return _left_by_accident(analysis, cut, entries, roles)


def _is_unused_draw(analysis: Analysis, entries: list[CutUse]) -> bool:
    """A reparameterised sample that is only ever detached is as good as `sample()`."""
    if entries[0].cut.site.instruction not in analysis.trace.run_records[CutSources].draws:
        return False
    born = {entry.cut.born for entry in entries}
    return not any(value.serial in born for b in analysis.trace.backwards for value in b.values)


def is_put_back(entries: list[CutUse]) -> bool:
    """Is what was gathered joined to a live value, as when a rank's own part takes its slot?"""
    return all(entry.role in (Role.MIXED, Role.SHIFT) for entry in entries)


def _is_used_as_activation(entry: CutUse) -> bool:
    """As opposed to a target or a weight. Neither side of a similarity is a target."""
    is_similarity = entry.consumer and entry.consumer.op in ("cosine_similarity", "cdist")
    is_constant = entry.role in (Role.TARGET, Role.LOSS_WEIGHT, Role.OTHER) and not is_similarity
    return not (is_constant or entry.operand.scalar)


def _left_by_accident(
    analysis: Analysis, cut: Cut, entries: list[CutUse], roles: set[Role]
) -> bool:
    """The ways out through Python state no intent, so the way back decides."""
    if cut.kind in (CutKind.MATH, CutKind.CONSTRUCTOR):
        of_one_parameter = cut.leaves.bit_count() == 1
        return of_one_parameter or bool(roles & {Role.MIXED, Role.FACTOR, Role.INPUT})
    if cut.kind is CutKind.ITEM and _is_coefficient(analysis, cut):
        return roles <= {Role.FACTOR, Role.MIXED}
    if cut.kind in (CutKind.NUMPY, CutKind.ITEM):
        return roles == {Role.MIXED} and any(entry.feeds_layers for entry in entries)
    return False


def _is_coefficient(analysis: Analysis, cut: Cut) -> bool:
    """Is the value a learnt number itself, as opposed to a statistic of weights or activations?"""
    first, *others = analysis.trace.each(cut.leaves)
    return not others and math.prod(first.shape) == 1


def _is_dead_end(entry: CutUse) -> bool:
    """Was the value made a new leaf, whose gradient nobody then looks at?"""
    leaf = entry.operand.leaf
    if leaf is None or not entry.operand.in_graph:
        return False
    return not (leaf.grad_read or leaf.differentiated or leaf.updated or leaf.optimizers)


def _is_skip_connection(entry: CutUse) -> bool:
    """Is the value joined to what layers have made of that same value, and then passed on?"""
    if entry.role is not Role.MIXED or not entry.feeds_layers or entry.consumer is None:
        return False
    if entry.cut.kind is CutKind.NO_GRAD or entry.operand.op not in optable.RESHAPES:
        return False
    pending = [(value, False) for value in entry.consumer.inputs if value.in_graph]
    seen = set(pending)
    for value, through_layer in pending:
        if value.serial == entry.cut.born and through_layer:
            return True
        steps = {(source, through_layer or has_weights(value)) for source in value.inputs}
        steps = {step for step in steps - seen if step[0].serial >= entry.cut.born}
        seen |= steps
        pending += steps
    return False


def _is_scored(entries: list[CutUse]) -> bool:
    """Is the sample's log-probability weighted by a reward, as in REINFORCE?"""
    for entry in entries:
        if entry.consumer is None or not entry.consumer.site.within("/distributions/"):
            continue
        consumers = consumers_of(entry.backward)
        reach = [entry.consumer]
        for value in reach:
            weighted = value.op == "exp" or (value.op == "mul" and len(value.inputs) > 1)
            if weighted and not value.site.library:
                return True
            reach += consumers.pop(value, ())
    return False
