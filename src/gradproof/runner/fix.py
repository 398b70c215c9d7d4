"""`--fix` and `--diff`: try each mechanical edit, and keep those that a second run proves."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from gradproof.report import Finding, Report, wording
from gradproof.report.coverage import has_gradient
from gradproof.report.paths import shorten
from gradproof.runner import signals
from gradproof.runner.callbacks import Callbacks
from gradproof.runner.draft import Draft, Unfit
from gradproof.runner.exchange import Plan
from gradproof.runner.script import Command, Script
from gradproof.runner.trials import Trials
from gradproof.source.location import Location

_MOST_HIDDEN = 4  # faults that may come to light, one behind the other, as one is fixed


@dataclass(frozen=True)
class Attempt:
    """A version of the program, the report on it, and the findings whose edits led to it."""

    draft: Draft
    report: Report
    fixed: list[Finding] = field(default_factory=list)


@dataclass(frozen=True)
class Repair:
    """The program as it is, and as far as it could be fixed. No file has been written."""

    first: Attempt
    last: Attempt
    refused: list[tuple[Finding, str]] = field(default_factory=list)


def repair(target: Script | Command, plan: Plan, callbacks: Callbacks, unsafe: bool) -> Repair:
    """An edit that overrules a stated intent is made only if `unsafe`."""
    heard: list[int] = []
    trials = Trials(target, callbacks, lambda: signals.name_of(heard[0]) if heard else None)
    # An edit must not bring a fault of any kind, also of one that the user is not told about.
    strict = replace(plan, settings=plan.settings.with_every_rule())

    def attempt(draft: Draft, fixed: list[Finding]) -> Attempt:
        if fixed:
            callbacks.progress(f"trying the fix for {_place(fixed[-1].location)}")
        return Attempt(draft, trials.report(replace(strict, sources=draft.sources)), fixed)

    def is_wanted(finding: Finding) -> bool:
        return plan.settings.keeps(finding) and (unsafe or not finding.fix_is_unsafe)

    def as_asked(found: Attempt) -> Attempt:
        if plan == strict or heard:
            return found
        return replace(found, report=trials.report(replace(plan, sources=found.draft.sources)))

    with signals.catching(heard.append, only=signals.ENDING):
        first = attempt(Draft(), [])
        last, refused = _fix_all(first, is_wanted, attempt)
        asked = as_asked(first)
        done = Repair(asked, asked if last is first else as_asked(last), refused)
    if heard:
        reason = f"the fixing was interrupted by {signals.name_of(heard[0])}"
        first = replace(first, report=replace(first.report, incomplete=reason))
        return Repair(first, first)
    return done


Run = Callable[[Draft, list[Finding]], Attempt]


def _fix_all(
    best: Attempt, is_wanted: Callable[[Finding], bool], run: Run
) -> tuple[Attempt, list[tuple[Finding, str]]]:
    """After each success it starts again, since what was refused may now work."""
    while True:
        refused = []
        for finding in best.report.findings:
            if finding.fails and finding.edits and is_wanted(finding):
                try:
                    best = _fix(best, finding, is_wanted, run)
                    break
                except Unfit as reason:
                    refused.append((finding, str(reason)))
        else:
            return best, refused


def _fix(
    before: Attempt, target: Finding, is_wanted: Callable[[Finding], bool], run: Run
) -> Attempt:
    """A finding that the edit brings to light has to be fixed with it."""
    after, finding = before, target
    for _ in range(1 + _MOST_HIDDEN):
        after = run(after.draft.edited(finding.edits), [*after.fixed, finding])
        new = _new_findings(before, target, after)
        if not new:
            if loss := _worse_ending(before.report, after.report) or _lost_reach(before, after):
                raise Unfit(loss)
            return after
        finding = new[0]
        if not (finding.edits and is_wanted(finding)):
            break
    raise Unfit(f"the next run finds {finding.rule} at {_place(finding.location)}")


def _new_findings(before: Attempt, target: Finding, after: Attempt) -> list[Finding]:
    """The target counts as new if it is still there."""

    def identity(finding: Finding, attempt: Attempt) -> tuple[object, ...]:
        return finding.rule, attempt.draft.place_in(before.draft, finding.location)

    others = (f for f in before.report.findings if f.fails and f is not target)
    known = Counter(identity(finding, before) for finding in others)
    new = []
    for finding in after.report.findings:
        if finding.fails:
            known[identity(finding, after)] -= 1
            if known[identity(finding, after)] < 0:
                new.append(finding)
    return new


def _worse_ending(before: Report, after: Report) -> str | None:
    """A run that sees less finds less, and that proves nothing."""
    was, error = (_last_line(report.script_error) for report in (before, after))
    if after.internal_error is not None:
        return "gradproof fails on the next run"
    if error not in (None, was):
        return f"the script then fails with {error}"
    if after.incomplete not in (None, before.incomplete):
        return f"then {after.incomplete}"
    if not after.backward_calls or (not after.steps and before.steps):
        return "the script then does not train"
    return "the script then fails sooner" if error and after.steps < before.steps else None


def _last_line(traceback: str | None) -> str | None:
    return traceback and traceback.strip().splitlines()[-1]


def _lost_reach(before: Attempt, after: Attempt) -> str | None:
    unfed = {p.name for p in after.report.parameters if not has_gradient(p)}
    if lost := [p.name for p in before.report.parameters if has_gradient(p) and p.name in unfed]:
        return f"the gradient then no longer reaches {wording.some(lost, 3)}"
    for term in before.report.terms if after.report.terms else ():
        place = before.draft.place_in(before.draft, term.location)
        terms = after.report.terms
        same = [t for t in terms if after.draft.place_in(before.draft, t.location) == place]
        if not any(set(term.modules) <= set(now.modules) for now in same or terms):
            return f"the loss term at {_place(term.location)} then reaches fewer modules"
    return None


def _place(where: Location) -> str:
    return wording.place(shorten(where))
