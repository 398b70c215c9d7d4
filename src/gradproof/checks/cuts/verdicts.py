"""Broken, or deliberate? Judges every cut by its consequence and by how the value came back."""

from __future__ import annotations

import ast
from collections.abc import Container
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from gradproof.analysis.claims import Claim, Damage, Repair
from gradproof.analysis.cut_uses import CutUse, Role
from gradproof.analysis.facts import Analysis
from gradproof.analysis.places import (
    also,
    at,
    inside_library,
    same_statement,
    switch_around,
)
from gradproof.checks.cuts.accidents import dead_terms, is_accident, is_put_back
from gradproof.checks.cuts.records import CutSources
from gradproof.checks.cuts.starving import starving_cuts
from gradproof.report import Related
from gradproof.source import syntax
from gradproof.source.location import Location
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
    """What one cut does, for graph-cut or discrete-op to put into words."""

    cut: Cut
    damage: Damage
    message: str
    leaves: int
    entries: list[CutUse]
    verb: str = ""
    starves: bool = False
    switch: Location | None = None  # where gradients were turned off
    excuse: str = ""
    others: list[Cut] = field(default_factory=list)  # other cuts in front of the same leaves

    @property
    def location(self) -> Location:
        return self.switch or at(self.cut.site)

    def claim(
        self, analysis: Analysis, label: str, fix: str, repair: Repair | None = None
    ) -> Claim:
        is_note, entry = self.damage is Damage.NONE, next(iter(self.entries), None)
        first_step = min((each.backward.step for each in self.entries), default=0)
        return Claim(
            self.damage,
            self.location,
            self.message,
            label,
            f"nothing, if that is meant; otherwise {fix}" if is_note else fix,
            excuse=self.excuse,
            leaves=self.leaves,
            verb=self.verb,
            related=self._related(entry),
            details=[] if is_note else self._details(analysis),
            repair=repair,
            step=analysis.onset(self.leaves) or first_step,
            explains=self.leaves if self.starves else 0,
            stop=Related(f"the gradient stops: {label}", self.location) if self.starves else None,
            cut=None if is_note else (self.cut, entry),
        )

    def _details(self, analysis: Analysis) -> list[str]:
        sources = analysis.trace.run_records[CutSources]
        return [
            f"{sources.idle_units[site]:.0%} of the units that line {site.location.line} splits "
            "get a gradient of zero"
            for site in sources.idle_behind(self.cut.site.instruction)[:1]
        ]

    def _related(self, entry: CutUse | None) -> list[Related]:
        site, where = self.cut.site, self.location
        related = inside_library(site)
        if where != at(site):
            related = also("the value is computed without history", site)
        if entry is not None:
            if entry.consumer is not None and at(entry.consumer.site).line != where.line:
                related += also("it comes back as a constant", entry.consumer.site)
            loss = entry.backward.roots[0].site if entry.backward.roots else entry.backward.site
            if all(each.location.line != at(loss).line for each in related):
                related += also("it reaches the loss", loss)
        for other in self.others[:3]:
            related += also("these parameters are also cut off", other.site)
        return related


_JUDGED: WeakKeyDictionary[Analysis, list[Verdict]] = WeakKeyDictionary()  # two rules share them


def verdicts(analysis: Analysis) -> list[Verdict]:
    """One verdict per statement, the gravest."""
    if analysis not in _JUDGED:
        _JUDGED[analysis] = _merged(analysis, _judge_all(analysis))
    return _JUDGED[analysis]


def _judge_all(analysis: Analysis) -> list[Verdict]:
    starving = [_starving(analysis, *found) for found in starving_cuts(analysis)]
    blamed = {cut.key for verdict in starving for cut in (verdict.cut, *verdict.others)}
    others = (
        _judge(analysis, entries, blamed)
        for key, entries in analysis.entries_by_cut.items()
        if key not in blamed
    )
    return sorted([*starving, *filter(None, others)], key=lambda each: each.damage is Damage.NONE)


def _merged(analysis: Analysis, found: list[Verdict]) -> list[Verdict]:
    merged: dict[object, Verdict] = {}
    for verdict in found:
        if verdict.cut.kind is CutKind.NO_GRAD:
            around = switch_around(verdict.cut.site, _SWITCHES)
            verdict.switch = around or _global_switch(analysis, verdict.cut)
        first = merged.setdefault(verdict.switch or same_statement(verdict.cut.site), verdict)
        if first.damage == verdict.damage:
            first.leaves |= verdict.leaves
    return list(merged.values())


def _starving(analysis: Analysis, cut: Cut, leaves: int, others: list[Cut]) -> Verdict:
    entries = analysis.entries_by_cut.get(cut.key, [])
    verdict = Verdict(
        cut, Damage.SEVERE, "no gradient", leaves, entries, "get", True, others=others
    )
    if not leaves & ~analysis.stopped and not analysis.failed_backward:
        verdict.message = "no gradient any more"
        if cut.kind in (CutKind.DETACH, CutKind.NO_GRAD):  # as when a stage is frozen on schedule
            in_vain = any(
                entry.backward.wasted > 1 and not entry.backward.used for entry in entries
            )
            verdict.damage = Damage.PARTIAL
            verdict.excuse = "" if in_vain else "a stage may be frozen on a schedule"
    return verdict


def _judge(
    analysis: Analysis, all_entries: list[CutUse], blamed: Container[object]
) -> Verdict | None:
    """Judge a cut that starves nothing."""
    cut = all_entries[0].cut
    is_carried = cut.kind in STATED and any(entry.carried for entry in all_entries)
    if cut.kind is CutKind.COPY or is_carried:
        return None
    entries = [entry for entry in all_entries if not entry.carried and entry.role is not Role.SHIFT]
    trained = [e for e in entries if e.cut.leaves & analysis.trained_by(e.backward)]
    leaves = cut.leaves & (analysis.expected_to_train or analysis.has_gradient)
    sure = [entry for entry in trained if not _is_doubtful(analysis, entry)]
    if terms := dead_terms(sure, all_entries):
        if cut.kind in STATED and all(_has_worse_cut(entry, blamed) for entry in terms):
            return None
        return Verdict(cut, Damage.PARTIAL, "a loss term sends no gradient", leaves, terms)
    if cut.kind is CutKind.COLLECTIVE and is_put_back(all_entries):
        return None
    if cut.site.third_party and cut.kind is not CutKind.COLLECTIVE:
        return None  # short of measured damage, a library knows what it does
    if sure and is_accident(analysis, cut, sure, all_entries):
        return Verdict(cut, Damage.PARTIAL, "only part of the gradient", leaves, sure, "get")
    noted = trained or ([] if leaves & analysis.has_gradient else entries)
    return _note(cut, leaves, [entry for entry in noted if not _is_doubtful(analysis, entry)])


def _has_worse_cut(entry: CutUse, blamed: Container[object]) -> bool:
    """In `log_prob * advantage.detach()`, the detach is right even if `log_prob` has been cut."""
    return any(other.key in blamed for other in entry.operand.cuts)


def _is_doubtful(analysis: Analysis, entry: CutUse) -> bool:
    """The source may link a number that left to one that came in, and the run show otherwise."""
    link = entry.cut.site, entry.operand.site
    return entry.cut.doubtful or analysis.trace.follows_escape.get(link) is False


def _note(cut: Cut, leaves: int, entries: list[CutUse]) -> Verdict | None:
    doubts = [entry for entry in entries if entry.role is not Role.OTHER]
    if not doubts:
        return None
    message = f"a value with no gradient is used as {_USED_AS[doubts[0].role]}"
    return Verdict(cut, Damage.NONE, message, leaves, doubts)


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
