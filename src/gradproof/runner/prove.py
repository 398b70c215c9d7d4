"""`--prove`: settle doubtful cuts by running the script again with each one's value changed.

A value that moves the loss and no gradient is a dead loss term. One that moves neither never came
back. One that moves both is a constant that shapes the gradient, which may well be meant.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from gradproof.report import Finding, Report
from gradproof.runner.exchange import Place, Record
from gradproof.runner.probe import Probe, Reading

MOST_CUTS = 8  # each costs one run, after two plain ones

_DEAD = "changing this value moves the loss and no gradient"
_SHAPES = "changing this value moves the gradients too: it acts as a constant, which may be meant"
_UNREACHED = "inconclusive: the value could not be changed in a second run"
_UNRUNNABLE = "inconclusive: run again, the script fails or stalls before its first backward"
_UNREPEATABLE = "inconclusive: two plain runs already differ; seed the script to use --prove"

_SEVERAL = "doubtful cuts: --prove can't run a job of several processes again"


def prove(
    report: Report,
    records: list[Record],
    trial: Callable[[Probe], list[Record]],
    progress: Callable[[str], None],
) -> Report:
    """The report, with its doubtful findings upgraded, dropped, or given a measurement."""
    candidates = [doubt for record in records for doubt in record.doubts]
    if not candidates:
        return report
    if sum(record.trains for record in records) > 1 or any(r.world > 1 for r in records):
        return replace(report, unobserved=[*report.unobserved, _SEVERAL])
    unobserved = list(report.unobserved)
    if len(candidates) > MOST_CUTS:
        left = len(candidates) - MOST_CUTS
        unobserved.append(f"{left} more doubtful cuts: --prove tries the first {MOST_CUTS}")
        candidates = candidates[:MOST_CUTS]
    runs = iter(range(1, len(candidates) + 3))

    def rerun(place: Place | None) -> list[Reading]:
        progress(f"proving: run {next(runs)} of {len(candidates) + 2}")
        records = trial(Probe(report.backward_calls, place))
        return [reading for record in records for reading in record.result or ()]

    plain = rerun(None)
    obstacle = _UNRUNNABLE if not plain else _UNREPEATABLE if plain != rerun(None) else None
    if obstacle:
        unobserved.append(f"the proof of doubtful cuts, which is {obstacle}")
    findings = list(report.findings)
    for doubt in candidates:
        outcome = obstacle or _compare(plain, rerun(doubt.place))
        findings = _settle(findings, doubt.finding, outcome)
    findings.sort(key=lambda finding: finding.sort_key)
    return replace(report, findings=findings, unobserved=unobserved)


def _settle(findings: list[Finding], doubt: Finding, outcome: str | None) -> list[Finding]:
    others = [finding for finding in findings if finding != doubt]
    was_reported = len(others) < len(findings)
    if outcome is None or not (was_reported or outcome == _DEAD):
        return others
    settled = replace(doubt, details=[*doubt.details, outcome])
    if outcome == _DEAD:
        fix = settled.fix.removeprefix("nothing, if that is meant; otherwise ")
        settled = replace(
            settled, severity="warning", message="a loss term sends no gradient", fix=fix
        )
    return [*others, settled]


def _compare(plain: list[Reading], nudged: list[Reading]) -> str | None:
    """What the first difference was. Later ones only follow from it."""
    for before, after in zip(plain, nudged, strict=False):
        if before.gradients != after.gradients:
            return _SHAPES
        if before.losses != after.losses:
            same_throughout = all(
                a.gradients == b.gradients for a, b in zip(plain, nudged, strict=False)
            )
            return _DEAD if same_throughout else _SHAPES
    complete = len(nudged) == len(plain) and nudged[-1].nudged
    return None if complete else _UNREACHED
