"""How a job went, as its command saw it, and the report that the jobs of all ranks add up to."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from gradproof.config import Settings
from gradproof.report import Report
from gradproof.runner.exchange import Record
from gradproof.runner.files.undo import Settled
from gradproof.runner.job import Job
from gradproof.runner.merge import first_error, merge
from gradproof.runner.signals import ENDING, name_of


@dataclass(frozen=True)
class Outcome:
    """What one command knows of its own job. Under a launcher, rank 0 gets one from each rank."""

    records: list[Record]
    failure: str | None = None  # how the first process ended, if badly
    interruption: str | None = None
    files: Settled = field(default_factory=Settled)
    rank: int = 0
    is_ready: bool = True  # its first steps have been watched
    is_over: bool = True

    @classmethod
    def of(cls, job: Job, interrupter: str | None) -> Outcome:
        """`interrupter` names the signal, or whatever else, that has told the command to end."""
        code, failure = job.exit_code or 0, None
        if code < 0:
            name = name_of(-code)
            if name in ENDING:
                interrupter = name
            else:
                failure = f"the program was killed by {name}\n"
        elif code and not interrupter:
            failure = first_error(job.records) or f"the program exited with code {code}\n"
        elif not code:
            if any(record.has_seen_enough for record in job.records):
                interrupter = None
            if job.was_stopped:
                failure = first_error([record for record in job.records if record.pid == job.pid])
        interruption = interrupter and f"the run was interrupted by {interrupter}"
        return cls(job.records, failure, interruption)


def records_of(outcomes: list[Outcome]) -> list[Record]:
    return [record for outcome in outcomes for record in outcome.records]


def report_of(outcomes: list[Outcome], settings: Settings) -> Report:
    report = merge(records_of(outcomes), settings)
    failures = [report.script_error, *(outcome.failure for outcome in outcomes)]
    interruption = next(filter(None, (outcome.interruption for outcome in outcomes)), None)
    if stopped := [record for record in records_of(outcomes) if record.has_failed_fast]:
        # How the other ranks and the launcher then ended is no news.
        failures, interruption = [first_error(stopped)], "--fail-fast stopped the run there"
    return replace(
        report,
        script_error=next(filter(None, failures), None),
        incomplete=interruption or report.incomplete,
        restored=[restored for outcome in outcomes for restored in outcome.files.restored],
    )
