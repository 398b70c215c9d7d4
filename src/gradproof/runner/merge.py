"""The one place where the records of all processes, of all ranks, become a report."""

from __future__ import annotations

from dataclasses import replace

from gradproof.config import Settings
from gradproof.report import Finding, Report, wording
from gradproof.runner.exchange import Record
from gradproof.runner.replicas import compared, without_borrowed_nans


def merge(records: list[Record], settings: Settings) -> Report:
    latest = max((record.attempt for record in records), default=0)
    current = [record for record in records if record.attempt == latest]
    speaking = _speaking(current)
    reports = [record.report for record in speaking if record.report is not None]
    if not reports:
        unseen = [] if speaking else ["everything: no Python process imported torch"]
        return Report(unobserved=unseen, incomplete=_incomplete(speaking))
    # The process with the most to say also has the parameter states that go with the findings.
    fullest = max(reports, key=lambda r: (sum(f.fails for f in r.findings), r.steps))
    findings = _findings(_guarded_before(latest, records) + speaking)
    across = compared(speaking, settings)
    unobserved = [note for report in (*reports, across) for note in report.unobserved]
    return replace(
        fullest,
        findings=sorted(findings + across.findings, key=lambda each: not each.fails),
        unobserved=list(dict.fromkeys(unobserved + _missing_ranks(current))),
        left_out=list(dict.fromkeys(part for report in reports for part in report.left_out)),
        replicated=across.replicated,
        script_error=first_error(speaking),
        internal_error=next((r.internal_error for r in reports if r.internal_error), None),
        incomplete=_incomplete(speaking),
    )


def _speaking(records: list[Record]) -> list[Record]:
    """Those with something to say, by rank; if none of them has a report, the last one too."""
    speaking = [r for r in records if r.trains or (r.report and _has_news(r.report))]
    speaking = without_borrowed_nans(sorted(speaking, key=lambda record: record.rank or 0))
    if not any(record.report for record in speaking):
        speaking += [record for record in records if record.report is not None][-1:]
    return speaking


def _has_news(report: Report) -> bool:
    """Launchers and helpers import torch too, and have nothing to say."""
    return bool(report.backward_calls or report.findings or report.internal_error)


def _guarded_before(attempt: int, records: list[Record]) -> list[Record]:
    """A restart must not wipe out what a guard had found, which may well have caused it."""
    earlier = [r for r in records if r.attempt < attempt and r.report and r.report.course]
    return without_borrowed_nans(earlier)


def _findings(records: list[Record]) -> list[Finding]:
    """Each once. A finding names its ranks if some rank does not have it."""
    found: dict[tuple[object, ...], list[tuple[int | None, Finding]]] = {}
    for record in records:
        seen: list[tuple[object, ...]] = []
        for finding in record.report.findings if record.report else ():
            seen.append(key := (finding.rule, finding.fails, finding.location))
            found.setdefault((*key, seen.count(key)), []).append((record.rank, finding))
    everyone = {record.rank for record in records if record.rank is not None}
    world = max(len(everyone), *(record.world for record in records))
    merged = []
    for sightings in found.values():
        ranks = sorted({rank for rank, _ in sightings if rank is not None})
        names = list(dict.fromkeys(name for _, each in sightings for name in each.parameters))
        merged.append(
            replace(sightings[0][1], parameters=names, ranks=ranks if len(ranks) < world else [])
        )
    return merged


def _missing_ranks(records: list[Record]) -> list[str]:
    heard = {record.rank for record in records if record.report is not None}
    world = max(record.world for record in records) if heard - {None} else 0
    silent = [str(rank) for rank in range(world) if rank not in heard]
    return [f"rank {wording.some(silent, 8)}: no report came in time"] if silent else []


def _incomplete(records: list[Record]) -> str | None:
    reasons = [record.broken_off for record in records]
    reasons += [record.report.incomplete for record in records if record.report]
    reasons += [
        f"{'a process' if record.rank is None else f'rank {record.rank}'} ended in mid-training "
        "without a final report"
        for record in records
        if not record.has_reported
    ]
    return next(filter(None, reasons), None)


def first_error(records: list[Record]) -> str | None:
    """The most telling one: not a bare exit code, and not a rank noticing that another has gone."""
    errors = [
        f"On rank {record.rank}:\n{record.error}" if record.world > 1 else record.error
        for record in records
        if record.error
    ]
    return min(errors, key=lambda e: ("Traceback" not in e, "Connection" in e), default=None)
