"""Which cut is to blame for each parameter that gets no gradient in the whole run."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from gradproof.analysis.cut_uses import CutUse, Role
from gradproof.analysis.facts import Analysis
from gradproof.source import syntax
from gradproof.trace import optable
from gradproof.trace.records import STATED, Backward, Cut, CutKind, leaves_of
from gradproof.trace.training import bits, union


def starving_cuts(analysis: Analysis) -> Iterator[tuple[Cut, int, list[Cut]]]:
    """(cut, the leaves that it starves, other cuts in front of them), most suspicious first."""
    trace, by_cut = analysis.trace, analysis.entries_by_cut
    cuts = [cut for cut in trace.cuts_reaching_loss.values() if not _is_stale_copy(analysis, cut)]
    cuts.sort(key=lambda cut: _suspicion(cut, by_cut.get(cut.key, [])), reverse=True)
    left, filled_in = analysis.starved, _given_zeros(analysis)
    for backward in analysis.failed_backward:
        left |= backward.reached or _behind_lifeless(backward, left)
    taken = 0 if analysis.failed_backward else analysis.meant_to_get_none
    for index, cut in enumerate(cuts):
        entries = by_cut.get(cut.key, [])
        is_target = entries and all(entry.role is Role.TARGET for entry in entries)
        if is_target and cut.kind is CutKind.COPY and cut.doubtful:
            continue  # a target network's average is no way for a gradient
        meant = left | _presumably_meant(analysis, cut, entries)
        meant |= 0 if cut.kind in (CutKind.NO_GRAD, CutKind.DISCRETE) else filled_in
        meant |= 0 if _is_meant_for_another_loss(cut, entries) else analysis.stopped
        leaves = _all_behind(analysis, cut) & meant & ~_teachers(analysis, cut, entries) & ~taken
        if leaves:
            taken |= leaves
            later = cuts[index + 1 :]
            yield (
                cut,
                leaves,
                [each for each in later if each.leaves & leaves and not each.doubtful],
            )


def teachers(analysis: Analysis) -> int:
    """The leaves that a stop-gradient keeps from training on purpose."""
    cuts, by_cut = analysis.trace.cuts_reaching_loss.values(), analysis.entries_by_cut
    return union(_teachers(analysis, cut, by_cut.get(cut.key, [])) for cut in cuts)


def _all_behind(analysis: Analysis, cut: Cut) -> int:
    """A leaf that was made to stand for a result would hand its gradient on, if it got one."""
    empty = analysis.trace.each(cut.leaves & ~analysis.has_gradient)
    return cut.leaves | union(leaf.stands_for for leaf in empty if leaf.found_empty)


def _given_zeros(analysis: Analysis) -> int:
    """Leaves that are arguments of custom Functions only, whose backward hands them zeros."""
    leaves = analysis.never_nonzero if analysis.trace.backward_calls > 1 else 0
    for backward in analysis.trace.backwards if leaves else ():
        for value in backward.values:
            if value.op != optable.FUNCTION:
                leaves &= ~leaves_of(source for source in value.inputs if source.leaf)
    return leaves


def _is_meant_for_another_loss(cut: Cut, entries: list[CutUse]) -> bool:
    """Such a cut was there all along, so it is not why a gradient has stopped in mid-run."""
    ignored = (Role.TARGET, Role.LOSS_WEIGHT, Role.OTHER, Role.SHIFT)
    is_unsure = cut.doubtful or cut.kind is CutKind.COPY
    return is_unsure or all(entry.carried or entry.role in ignored for entry in entries)


def _behind_lifeless(backward: Backward, starved: int) -> int:
    """Backward raised, so something behind the loss was meant to train, whatever else we know."""
    leaves = leaves_of(cut for root in backward.roots for cut in root.cuts if not cut.doubtful)
    return 0 if leaves & starved else leaves


def _presumably_meant(analysis: Analysis, cut: Cut, entries: list[CutUse]) -> int:
    """With no optimizer and no update to go by, whatever requires a gradient should get one."""
    trace = analysis.trace
    if trace.optimizers or trace.snippet or analysis.expected_to_train or cut.site.third_party:
        return 0
    if any(leaf.updated for leaf in trace.leaves) or cut.kind is CutKind.COPY or cut.doubtful:
        return 0
    unfed = list(trace.each(cut.leaves & ~analysis.has_gradient))
    if any(entry.role is Role.TARGET or entry.carried for entry in entries):
        return 0
    if cut.kind is CutKind.NO_GRAD:  # a frozen teacher is a model of its own
        trained = {leaf.model for leaf in trace.each(analysis.has_gradient)}
        unfed = [leaf for leaf in unfed if leaf.model in trained and not leaf.in_eval]
    return bits(leaf for leaf in unfed if not leaf.times_recreated)


def _teachers(analysis: Analysis, cut: Cut, entries: list[CutUse]) -> int:
    """Networks that are frozen on purpose, in an optimizer that was simply given everything."""
    trace = analysis.trace
    if cut.kind not in STATED or analysis.failed_backward:
        return 0
    gives_targets = any(entry.role is Role.TARGET for entry in entries)
    others_train = any(
        leaf.is_parameter and not leaf.in_eval for leaf in trace.each(analysis.has_gradient)
    )
    return bits(
        leaf
        for leaf in trace.each(cut.leaves)
        if (leaf.loaded and gives_targets) or (leaf.in_eval and (gives_targets or others_train))
    )


def _is_stale_copy(analysis: Analysis, cut: Cut) -> bool:
    """A model copied once and then trained is a matter of the optimizer, not of the graph."""
    if rebound_leaves(analysis, cut):
        return True
    passes = analysis.trace.backwards
    once = len(passes) > 0 and analysis.trace.backward_calls > 1 and cut.born < passes[0].serial
    return cut.kind is CutKind.COPY and once and bool(analysis.stepped)


def rebound_leaves(analysis: Analysis, cut: Cut) -> int:
    """Optimized tensors whose variable this line gives to a new leaf: `z = z.detach()...`."""
    statement = cut.leaves & analysis.starved and syntax.statement_of(
        syntax.node_at(cut.site.instruction)
    )
    if cut.kind is CutKind.COPY or not isinstance(statement, ast.Assign):
        return 0
    new_leaves = (value for b in analysis.trace.backwards for value in b.values if value.leaf)
    if not any(other.key == cut.key for value in new_leaves for other in value.cuts):
        return 0
    names = {syntax.called_name(target) for target in statement.targets} - {""}
    leaves = analysis.trace.each(cut.leaves & analysis.starved)
    return bits(leaf for leaf in leaves if leaf.name.rpartition(".")[2] in names)


def _suspicion(cut: Cut, entries: list[CutUse]) -> tuple[object, ...]:
    roles = {entry.role for entry in entries}
    return (
        not cut.doubtful or cut.kind is CutKind.COPY,
        Role.TERM in roles,
        not roles <= {Role.TARGET, Role.OTHER, Role.LOSS_WEIGHT},
        not cut.site.third_party,
        cut.kind is not CutKind.DISCRETE,  # masks and indices are everywhere
        cut.kind not in (*STATED, CutKind.GRAD),
        cut.born,
        not any(entry.backward.used for entry in entries),  # a whole pass in vain
    )
