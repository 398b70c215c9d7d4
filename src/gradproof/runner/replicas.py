"""What only the ranks' records together can show."""

from __future__ import annotations

from dataclasses import replace

from gradproof.analysis.causes import is_ignored
from gradproof.checks.ranks.blame import is_out_of_line
from gradproof.checks.ranks.drift import histories_of
from gradproof.checks.ranks.replica import Replica
from gradproof.checks.ranks.rule_unsynced_ranks import compare
from gradproof.config import Settings
from gradproof.report import Finding, Report
from gradproof.runner.exchange import Record

_UNEVEN = "whether the ranks agree: under `join`, their steps are not in line"


def compared(records: list[Record], settings: Settings) -> Report:
    """A report of nothing but what the comparison has shown."""
    jobs = [histories_of(replicas) for replicas in _process_groups(records)]
    found = [finding for job in jobs for finding in compare(job) if not is_ignored(finding)]
    once = {(finding.location, finding.fails): finding for finding in reversed(found)}
    histories = [history for job in jobs for history in job]
    apart = {history.weight.name for history in histories if not history.ends_identical}
    return settings.apply(
        Report(
            findings=list(once.values())[::-1],
            unobserved=[_UNEVEN] if any(map(is_out_of_line, histories)) else [],
            replicated=len({history.weight.name for history in histories} - apart),
        )
    )


def _process_groups(records: list[Record]) -> list[list[Replica]]:
    """A script may start its ranks several times over. Siblings go together, in their order."""
    members = [(r, r.replica) for r in sorted(records, key=lambda r: r.started) if r.replica]
    are_distinct = len({replica.rank for _, replica in members}) == len(members)
    groups: dict[object, list[dict[int, Replica]]] = {}
    for record, replica in members:
        alike = groups.setdefault((replica.world, are_distinct or record.parent), [])
        if all(replica.rank in group for group in alike):
            alike.append({})
        next(group for group in alike if replica.rank not in group)[replica.rank] = replica
    return [[g[rank] for rank in sorted(g)] for alike in groups.values() for g in alike]


def without_borrowed_nans(records: list[Record]) -> list[Record]:
    """Averaging hands one rank's NaN to all. It is told by the ranks that were nearest to it."""
    nearness = [_nearness(record) for record in records]
    nearest = min(filter(None, nearness), default=None)
    return [
        replace(record, report=_without_nans(record.report))
        if record.report and own not in (None, nearest)
        else record
        for record, own in zip(records, nearness, strict=True)
    ]


def _nearness(record: Record) -> tuple[int, int] | None:
    if record.report is None or record.replica is None or not record.replica.is_coupled:
        return None
    steps = [finding.step or 0 for finding in filter(_is_nan, record.report.findings)]
    return (min(steps), record.replica.nan_distance) if steps else None


def _is_nan(finding: Finding) -> bool:
    return finding.rule == "non-finite" and finding.fails


def _without_nans(report: Report) -> Report:
    return replace(report, findings=[each for each in report.findings if not _is_nan(each)])
