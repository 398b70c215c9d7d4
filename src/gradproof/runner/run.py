"""`gradproof run`: watch a program's first steps from outside, stop it, and deliver one report.

The program runs in processes of its own. So whatever it does (`os._exit`, a segmentation fault, a
thread that never ends), this process is left to put files back, to report, and to exit.
"""

from __future__ import annotations

import dataclasses
import signal
import socket
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from gradproof.report import Report, json_file
from gradproof.runner import signals
from gradproof.runner.audience import Audience
from gradproof.runner.exchange import Plan
from gradproof.runner.job import Job
from gradproof.runner.outcome import Outcome, records_of, report_of
from gradproof.runner.ranks import Ranks
from gradproof.runner.script import Command, Script
from gradproof.runner.trials import Trials

_FOR_THIS_RANK = 120.0  # seconds without news, once another rank is ready
_AFTER_FAILURE = 3.0  # seconds to notice by itself that another rank has gone
_FOR_ECHOES = 2.0  # seconds for all ranks to tell of a NaN, before one of them is blamed
_FAILED = 3  # the exit code of a rank that fails while others go on
_STILL_GOING = "the run was still going when this was written"


def run(target: Script | Command, plan: Plan, audience: Audience, ranks: Ranks) -> int:
    """Run `target`, deliver its report, and return the exit code."""
    with signals.witness() as was_broadcast, Job(target, plan) as job:
        course = (_WholeRun if plan.keep_going else _ShortRun)(target, plan, audience, ranks, job)
        with signals.catching(lambda number: course.signalled(number, was_broadcast)):
            try:
                ranks.join()
                return course.follow()
            finally:
                ranks.leave()


def report_on(target: Script | Command, plan: Plan) -> Report:
    """The report of a run that speaks to nobody, and that knows of no launcher."""
    reports: list[Report] = []

    def keep(report: Report) -> int:
        reports.append(report)
        return 0

    run(target, plan, Audience(keep), Ranks(None))
    return reports[-1]


class _Run:
    """What the two kinds of run share."""

    def __init__(
        self, target: Script | Command, plan: Plan, audience: Audience, ranks: Ranks, job: Job
    ) -> None:
        self._plan, self._audience, self._ranks, self._job = plan, audience, ranks, job
        self._trials = Trials(target, audience, lambda: self._signal, not ranks.is_one_of_many)
        self._signal: str | None = None
        self._progress = ""
        self._outcomes: dict[int, Outcome] = {}  # rank 0 has the latest of each rank
        self._delivered: Report | None = None
        self._code = 0

    def signalled(self, number: signal.Signals, was_broadcast: Callable[[], bool]) -> None:
        is_ending = number.name in signals.ENDING
        if is_ending:
            self._signal = number.name
        if not was_broadcast() and (self._plan.keep_going or not is_ending):
            self._job.forward(number)

    def _show_progress(self) -> None:
        if self._job.progress != self._progress:
            self._progress = self._job.progress
            if self._progress and self._ranks.rank == 0:
                self._audience.progress(self._progress)

    def _share(self, outcome: Outcome, idle: Callable[[], None]) -> tuple[int, bool]:
        """Meet the other ranks. Returns the exit code so far, and whether it is the last word."""
        message = dataclasses.asdict(replace(outcome, rank=self._ranks.rank))
        code, is_final = self._ranks.meet(message, self._hear, idle)
        return code, is_final

    def _hear(self, messages: list[Any]) -> tuple[int, bool]:
        present = [json_file.decode(Outcome, message) for message in messages]
        self._outcomes.update({outcome.rank: outcome for outcome in present})
        outcomes, own = list(self._outcomes.values()), present[0]
        report = report_of(outcomes, self._plan.settings)
        is_final = all(outcome.is_over for outcome in present) or _must_leave(own)
        if self._plan.guard:
            self._audience.update(replace(report, incomplete=_STILL_GOING))
        for failure in (failure for outcome in present for failure in outcome.not_restored):
            self._audience.warn(f"could not put back {failure}")
        if is_final and own.is_over:  # a trial can't be undone while the real run writes
            report = self._trials.refine(report, records_of(outcomes), self._plan)
        is_due = all(o.is_ready for o in present) and not (self._plan.guard or self._plan.prove)
        if (is_final or is_due) and report != self._delivered:
            self._delivered, self._code = report, self._audience.deliver(report)
        return self._code, is_final


class _ShortRun(_Run):
    """The first steps only. A program that is cut short leaves files as they were."""

    def follow(self) -> int:
        job = self._job
        job.wait(self._is_time_to_stop)
        has_ended = job.has_ended() and not self._signal
        if has_ended and job.exit_code or self._signal:
            self._ranks.announce("failed")
        self._ranks.announce("ready")
        was_killed = (job.exit_code or 0) < 0
        is_disturbed = any(record.is_disturbed for record in job.records)
        if self._ranks.meet(was_killed or is_disturbed or not has_ended, any, self._idle):
            job.stop()
            outcome = self._undo()
        else:
            job.keep_files()
            outcome = Outcome.of(job, self._signal)
        return self._share(outcome, self._idle)[0]

    def _is_time_to_stop(self) -> bool:
        self._show_progress()
        return bool(self._signal) or self._job.is_ready() or self._is_called_off()

    def _is_called_off(self) -> bool:
        """By another rank, which this one may be waiting for in a collective."""
        quiet = time.monotonic() - self._job.last_news
        limits = {"failed": _AFTER_FAILURE, "ready": _FOR_THIS_RANK}
        return any(quiet > limit and self._ranks.has_heard(news) for news, limit in limits.items())

    def _idle(self) -> None:
        if self._signal:
            self._ranks.announce("failed")

    def _undo(self) -> Outcome:
        """Of ranks that have touched the same file, the first has the original."""
        host = socket.gethostname()
        touched = {f"{host}:{o.path}": o.touched for o in self._job.originals().values()}
        first = self._ranks.meet(touched, _earliest_of_shared, self._idle)
        others = [
            name.partition(":")[2] for name, at in touched.items() if first.get(name, at) < at
        ]
        undone = self._job.undo_files(others)
        outcome = Outcome.of(self._job, self._signal)
        return replace(outcome, restored=undone.restored, not_restored=undone.failures)


class _WholeRun(_Run):
    """The user's real run: it is reported on, and never ended by us.

    The ranks meet whenever one has news. One that has finished stays for the others' sake, because
    a launcher takes its exit code for a reason to kill them.
    """

    _is_ready = False
    _told: tuple[bool, bool, frozenset[object]] = (False, False, frozenset())

    def follow(self) -> int:
        job = self._job
        while True:
            job.wait(lambda: self._state() != self._told or self._ranks.is_called())
            if self._plan.guard and any(record.world > 1 for record in job.records):
                job.wait(job.has_ended, _FOR_ECHOES)
            self._told = is_ready, is_over, _ = self._state()
            outcome = replace(Outcome.of(job, self._signal), is_ready=is_ready, is_over=is_over)
            code, is_final = self._share(outcome, self._ranks.call)
            if is_final or _must_leave(outcome):
                job.wait(job.has_ended)
                job.keep_files()
                return code if is_final else code or _FAILED

    def _state(self) -> tuple[bool, bool, frozenset[object]]:
        """What the others are told of, whenever it changes."""
        job = self._job
        self._show_progress()
        if not self._is_ready and job.is_ready():
            self._is_ready = True
            if not self._plan.guard:
                job.release()
        reports = [record.report for record in job.records if record.report and self._plan.guard]
        found = [(f.rule, f.fails, f.location) for report in reports for f in report.findings]
        reached = [report.steps for report in reports if self._ranks.rank == 0]
        return self._is_ready, job.has_ended(), frozenset([*found, *reached])


def _must_leave(outcome: Outcome) -> bool:
    """A launcher has to learn of a failure at once, to end or restart the other ranks."""
    return outcome.is_over and bool(outcome.failure or outcome.interruption)


def _earliest_of_shared(touched: list[dict[str, float]]) -> dict[str, float]:
    times: dict[str, list[float]] = {}
    for each in touched:
        for name, at in each.items():
            times.setdefault(name, []).append(at)
    return {name: min(all_times) for name, all_times in times.items() if len(all_times) > 1}
