"""Broken, or deliberate? Judges every cut by its consequence and by how the value came back."""

from __future__ import annotations

import ast
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from gradproof.analysis.evidence.accidental_cuts import dead_terms, is_accident
from gradproof.analysis.evidence.analysis import (
    Analysis,
    also,
    at,
    inside_library,
    parameters_that,
    same_statement,
)
from gradproof.analysis.evidence.blocking_cuts import starving_cuts
from gradproof.analysis.evidence.cut_uses import CutUse, Role
from gradproof.report import Edit, Finding, Related, Severity
from gradproof.source import syntax
from gradproof.source.location import Location
from gradproof.source.sites import Site
from gradproof.trace.records import STATED, Cut, CutKind

_SWITCHES = ("no_grad", "inference_mode", "set_grad_enabled")
_USED_AS = {
    Role.TARGET: "a target",
    Role.LOSS_WEIGHT: "a weight in the loss",
    Role.FACTOR: "a factor",
    Role.MIXED: "part of an activation",
    Role.INPUT: "the input of a layer",
    Role.TERM: "an offset in the loss",
    Role.OTHER: "an operand",
}


@dataclass
class Verdict:
    cut: Cut
    severity: Severity
    message: str
    leaves: int
    entries: list[CutUse]
    switch: Location | None = None  # where gradients were turned off
    twins: list[Cut] = field(default_factory=list)  # other cuts in front of the same leaves

    @property
    def location(self) -> Location:
        return self.switch or at(self.cut.site)

    def finding(
        self, analysis: Analysis, rule: str, label: str, fix: str, edits: list[Edit]
    ) -> Finding:
        cut, where = self.cut, self.location
        related = inside_library(cut.site)
        if where != at(cut.site):
            related = also("the value is computed without history", cut.site)
        if self.entries:
            entry = self.entries[0]
            if entry.consumer is not None and at(entry.consumer.site).line != where.line:
                related += also("it comes back as a constant", entry.consumer.site)
            loss = entry.backward.roots[0].site if entry.backward.roots else entry.backward.site
            if all(each.location.line != at(loss).line for each in related):
                related += also("it reaches the loss", loss)
        for twin in self.twins[:3]:
            related += also("another road from the same parameters is cut", twin.site)
        if self.severity != "note":
            analysis.broken.append((cut, self.entries[0] if self.entries else None, where))
        if self.severity == "error":
            names = analysis.explain(self.leaves, Related(f"the gradient stops: {label}", where))
        else:
            names = analysis.names(self.leaves)
        return Finding(
            rule, self.severity, self.message, fix, where, names, related, label, edits=edits
        )


_JUDGED: WeakKeyDictionary[Analysis, list[Verdict]] = WeakKeyDictionary()  # two rules share them


def verdicts(analysis: Analysis) -> list[Verdict]:
    """One verdict per statement, the gravest."""
    if analysis not in _JUDGED:
        _JUDGED[analysis] = _judge_all(analysis)
    return _JUDGED[analysis]


def _judge_all(analysis: Analysis) -> list[Verdict]:
    by_cut: dict[tuple[Site, CutKind], list[CutUse]] = {}
    for entry in analysis.entries:
        by_cut.setdefault(entry.cut.key, []).append(entry)
    starving = [
        Verdict(cut, "error", _no_gradient(leaves), leaves, by_cut.get(cut.key, []), twins=twins)
        for cut, leaves, twins in starving_cuts(analysis, by_cut)
    ]
    blamed = {cut.key for verdict in starving for cut in (verdict.cut, *verdict.twins)}
    others = (_judge(analysis, entries) for key, entries in by_cut.items() if key not in blamed)
    found = sorted([*starving, *filter(None, others)], key=lambda v: v.severity == "note")
    merged: dict[object, Verdict] = {}
    for verdict in found:
        if verdict.cut.kind is CutKind.NO_GRAD:
            verdict.switch = _switch_around(verdict.cut.site) or _global_switch(
                analysis, verdict.cut
            )
        first = merged.setdefault(verdict.switch or same_statement(verdict.cut.site), verdict)
        if first.severity == verdict.severity and first is not verdict:
            first.leaves |= verdict.leaves
            if first.severity == "error":
                first.message = _no_gradient(first.leaves)
    return list(merged.values())


def _no_gradient(leaves: int) -> str:
    return f"{parameters_that(leaves, 'get')} no gradient"


def _judge(analysis: Analysis, all_entries: list[CutUse]) -> Verdict | None:
    """Judge a cut that starves nothing."""
    cut = all_entries[0].cut
    if cut.site.third_party or cut.kind is CutKind.COPY:
        return None
    if cut.kind in STATED and any(entry.carried for entry in all_entries):
        return None
    entries = [entry for entry in all_entries if not entry.carried and entry.role is not Role.SHIFT]
    trained = [e for e in entries if e.cut.leaves & analysis.trained_by(e.backward)]
    leaves = cut.leaves & (analysis.expected_to_train or analysis.has_gradient)
    sure = [entry for entry in trained if not entry.cut.doubtful]
    if terms := dead_terms(sure, all_entries):
        return Verdict(cut, "warning", "a loss term sends no gradient", leaves, terms)
    if sure and is_accident(analysis, cut, sure, all_entries):
        message = f"{parameters_that(leaves, 'get')} only part of the gradient"
        return Verdict(cut, "warning", message, leaves, sure)
    doubts = trained or [entry for entry in entries if not leaves & analysis.has_gradient]
    doubts = [
        e for e in doubts if e.role is Role.TERM or not (e.cut.doubtful or e.role is Role.OTHER)
    ]
    if not doubts:
        return None
    message = f"a value with no gradient is used as {_USED_AS[doubts[0].role]}"
    return Verdict(cut, "note", message, leaves, doubts)


def _global_switch(analysis: Analysis, cut: Cut) -> Location | None:
    """A bare `torch.set_grad_enabled(False)` that was never undone."""
    site = analysis.trace.switched_off
    if site is None or cut.site.third_party:
        return None
    return (
        at(site)
        if isinstance(syntax.statement_of(syntax.node_at(site.instruction)), ast.Expr)
        else None
    )


def _switch_around(site: Site) -> Location | None:
    """The `with torch.no_grad()`, or the decorator, that was in force at `site`."""
    for instruction in site.stack:
        for outer in syntax.ancestors(syntax.node_at(instruction)):
            switches: list[ast.expr] = []
            if isinstance(outer, ast.With):
                switches = [item.context_expr for item in outer.items]
            elif isinstance(outer, ast.FunctionDef):
                switches = outer.decorator_list
            for switch in switches:
                if syntax.called_name(switch) in _SWITCHES:
                    return syntax.locate(switch, instruction.file)
            if isinstance(outer, ast.FunctionDef):
                break
    return None
