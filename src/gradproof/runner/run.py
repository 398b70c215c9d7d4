"""`gradproof run`: watch a program's first steps from outside, stop it, and deliver one report.

The program runs in processes of its own. So whatever it does (`os._exit`, a segmentation fault, a
thread that never ends), this process is left to put files back, to report, and to exit.
"""

from __future__ import annotations

import dataclasses
import os
import signal
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from gradproof.report import Report, json_file
from gradproof.runner import signals
from gradproof.runner.callbacks import Callbacks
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


def run(target: Script | Command, plan: Plan, callbacks: Callbacks, ranks: Ranks) -> int:
    """Run `target`, deliver its report, and return the exit code."""
    with signals.witness() as was_broadcast, Job(target, plan, callbacks.say) as job:
        course = (_WholeRun if plan.keep_going else _ShortRun)(target, plan, callbacks, ranks, job)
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

    run(target, plan, Callbacks(keep), Ranks(None))
    return reports[-1]


class _Run:
    """What the two kinds of run share."""

    def __init__(
        self, target: Script | Command, plan: Plan, callbacks: Callbacks, ranks: Ranks, job: Job
    ) -> None:
        self._plan, self._callbacks, self._ranks, self._job = plan, callbacks, ranks, job
        self._trials = Trials(target, callbacks, lambda: self._signal, not ranks.is_one_of_many)
        self._signal: str | None = None
        self._progress = ""
        self._outcomes: dict[int, Outcome] = {}  # rank 0 has the latest of each rank
        self._delivered: Report | None = None
        self._code = 0

    def signalled(self, number: int, was_broadcast: Callable[[int], bool]) -> None:
        name = signals.name_of(number)
        if name in signals.ENDING:
            self._signal = name
        if not was_broadcast(number) and (self._plan.keep_going or name not in signals.ENDING):
            self._job.forward(number)
        if name in signals.SUSPENDING:
            os.kill(os.getpid(), signal.SIGSTOP)

    def _show_progress(self) -> None:
        if self._job.progress != self._progress:
            self._progress = self._job.progress
            if self._progress and self._ranks.rank == 0:
                self._callbacks.progress(self._progress)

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
            self._callbacks.update(replace(report, incomplete=_STILL_GOING))
        for outcome in present:
            self._callbacks.tell_of(outcome.files)
        if is_final and own.is_over:  # a trial can't be undone while the real run writes
            report = self._trials.refine(report, records_of(outcomes), self._plan)
        is_due = all(o.is_ready for o in present) and not (self._plan.guard or self._plan.prove)
        if (is_final or is_due) and report != self._delivered:
            self._delivered, self._code = report, self._callbacks.deliver(report)
        return self._code, is_final


class _ShortRun(_Run):
    """The first steps only. Unless the program reaches its own successful end, files go back."""

    def follow(self) -> int:
        job = self._job
        job.wait(self._is_time_to_stop)
        has_ended = job.has_ended() and not self._signal
        if has_ended and job.exit_code or self._signal:
            self._ranks.announce("failed")
        self._ranks.announce("ready")
        is_disturbed = any(record.is_disturbed for record in job.records)
        must_undo = is_disturbed or not (has_ended and job.has_succeeded())
        if self._ranks.meet(must_undo, any, self._idle):
            job.stop()
            self._ranks.meet(None, len, self._idle)  # no rank may write while another puts back
            files = job.undo_files()
        else:
            files = job.keep_files()
        return self._share(replace(Outcome.of(job, self._signal), files=files), self._idle)[0]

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
                if (job.exit_code or 0) > _FAILED:  # schedulers requeue a job by such codes
                    return job.exit_code or 0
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
