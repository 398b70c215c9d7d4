"""`gradproof run`: watch a program's first steps from outside, stop it, and deliver one report.

The program runs in processes of its own. So whatever it does (`os._exit`, a segmentation fault, a
thread that never ends), this process is left to put files back, to report, and to exit.
"""

from __future__ import annotations

import dataclasses
import os
import signal
import socket
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any

from gradproof.report import Report, Restored, json_file
from gradproof.runner.exchange import Plan, Record
from gradproof.runner.job import Job
from gradproof.runner.merge import first_error, merge
from gradproof.runner.prove import prove
from gradproof.runner.ranks import Ranks
from gradproof.runner.script import Command, Script

_ENDING = ("SIGINT", "SIGTERM", "SIGHUP")
_PASSED_ON = ("SIGUSR1", "SIGUSR2")  # schedulers send these to ask for a checkpoint
_FOR_THIS_RANK = 120.0  # seconds without news, once another rank is ready
_AFTER_FAILURE = 3.0  # seconds to notice by itself that another rank has gone


@dataclass(frozen=True)
class Audience:
    """Where a run's words go."""

    deliver: Callable[[Report], int]  # returns the exit code; a later report replaces an earlier
    progress: Callable[[str], None]
    warn: Callable[[str], None]


@dataclass(frozen=True)
class Outcome:
    """What one command knows of its own job. Under a launcher, rank 0 gets one from each rank."""

    records: list[Record]
    failure: str | None = None  # how the first process ended, if badly
    interruption: str | None = None
    restored: list[Restored] = field(default_factory=list)
    not_restored: list[str] = field(default_factory=list)


def run(target: Script | Command, plan: Plan, audience: Audience, ranks: Ranks) -> int:
    """Run `target`, deliver its report, and return the exit code."""
    with Job(target, plan) as job:
        running = _Run(target, plan, audience, ranks, job)
        with _catching(running.signalled):
            try:
                ranks.join()
                return running.let_it_run() if plan.keep_going else running.check()
            finally:
                ranks.leave()


def report_on(target: Script | Command, plan: Plan) -> Report:
    """The report of a run that speaks to nobody, and that knows of no launcher."""
    reports: list[Report] = []

    def keep(report: Report) -> int:
        reports.append(report)
        return 0

    run(target, plan, Audience(keep, lambda _: None, warnings.warn), Ranks(None))
    return reports[-1]


def trial(target: Script | Command, plan: Plan, until: Callable[[], bool]) -> list[Record]:
    """Run `target` once more, in silence, and leave no trace. `until` can end it early."""
    with Job(target, replace(plan, is_trial=True, keep_going=False)) as job:
        job.wait(lambda: job.has_seen_enough() or job.has_ended() or until())
        job.stop()
        job.undo_files()
        return job.records


class _Run:
    """The course of one command."""

    def __init__(
        self, target: Script | Command, plan: Plan, audience: Audience, ranks: Ranks, job: Job
    ) -> None:
        self._target, self._plan, self._audience = target, plan, audience
        self._ranks, self._job = ranks, job
        self._started = time.monotonic()
        self._signal: str | None = None
        self._progress = ""
        self._delivered: Report | None = None
        self._code = 0

    def signalled(self, number: signal.Signals) -> None:
        if number.name in _ENDING:
            self._signal = number.name
        is_ours_to_handle = number.name in _ENDING and not self._plan.keep_going
        if not is_ours_to_handle and not (number == signal.SIGINT and _is_in_foreground()):
            self._job.forward(number)

    def check(self) -> int:
        """The first steps only. A program that is cut short leaves files as they were."""
        job = self._job
        job.wait(lambda: self._signal or self._is_ready() or self._is_called_off())
        has_ended = job.has_ended() and not self._signal
        if has_ended and job.exit_code or self._signal:
            self._ranks.announce("failed")
        self._ranks.announce("ready")
        was_killed = (job.exit_code or 0) < 0
        if self._meet(was_killed or not has_ended, any):
            job.stop()
            outcome = self._undo()
        else:
            job.keep_files()
            outcome = self._outcome()
        return self._conclude(outcome, is_final=True)

    def let_it_run(self) -> int:
        """The user's real run: it is reported on, and never ended by us."""
        job = self._job
        job.wait(self._is_ready)
        job.release()
        if not self._plan.prove:  # a trial can't be undone while the real run writes
            self._conclude(self._outcome(), is_final=False)
        job.wait(job.has_ended)
        job.keep_files()
        return self._conclude(self._outcome(), is_final=True)

    def _is_ready(self) -> bool:
        job = self._job
        if job.progress != self._progress:
            self._progress = job.progress
            if self._progress and self._ranks.rank == 0:
                self._audience.progress(self._progress)
        return job.has_ended() or job.has_seen_enough()

    def _is_called_off(self) -> bool:
        """By another rank, which this one may be waiting for in a collective."""
        quiet = time.monotonic() - self._job.last_news
        return (quiet > _AFTER_FAILURE and self._ranks.has_heard("failed")) or (
            quiet > _FOR_THIS_RANK and self._ranks.has_heard("ready")
        )

    def _meet(self, message: Any, answer: Callable[[list[Any]], Any]) -> Any:
        def idle() -> None:
            if self._signal:
                self._ranks.announce("failed")

        return self._ranks.meet(message, answer, idle)

    def _undo(self) -> Outcome:
        """Of ranks that have touched the same file, the first has the original."""
        host = socket.gethostname()
        touched = {f"{host}:{o.path}": o.touched for o in self._job.originals().values()}
        first = self._meet(touched, _earliest_of_shared)
        others = [
            name.partition(":")[2] for name, at in touched.items() if first.get(name, at) < at
        ]
        undone = self._job.undo_files(others)
        return replace(self._outcome(), restored=undone.restored, not_restored=undone.failures)

    def _outcome(self) -> Outcome:
        job, failure = self._job, None
        has_reported = any(record.has_seen_enough for record in job.records)
        signalled = None if has_reported else self._signal
        if (code := job.exit_code or 0) < 0:
            name = next((each.name for each in signal.Signals if each == -code), f"signal {-code}")
            if name in _ENDING:
                signalled = name
            else:
                failure = f"the program was killed by {name}\n"
        elif code and not self._signal:
            failure = first_error(job.records) or f"the program exited with code {code}\n"
        elif code:
            signalled = self._signal
        elif job.was_stopped:
            failure = first_error([record for record in job.records if record.pid == job.pid])
        return Outcome(
            job.records, failure, signalled and f"the run was interrupted by {signalled}"
        )

    def _conclude(self, outcome: Outcome, is_final: bool) -> int:
        def deliver(messages: list[Any]) -> int:
            outcomes = [json_file.decode(Outcome, message) for message in messages]
            for failure in (failure for each in outcomes for failure in each.not_restored):
                self._audience.warn(f"could not put back {failure}")
            report = _report(outcomes)
            if self._plan.prove and is_final:
                report = self._prove(report, [r for each in outcomes for r in each.records])
            if report != self._delivered:
                self._delivered, self._code = report, self._audience.deliver(report)
            return self._code

        return int(self._meet(dataclasses.asdict(outcome), deliver))

    def _prove(self, report: Report, records: list[Record]) -> Report:
        patience = 60 + 3 * (time.monotonic() - self._started)

        def rerun(plan: Plan) -> list[Record]:
            deadline = time.monotonic() + patience
            if self._signal:
                return []
            return trial(
                self._target, plan, lambda: bool(self._signal) or time.monotonic() > deadline
            )

        return prove(report, records, rerun, self._audience.progress)


def _report(outcomes: list[Outcome]) -> Report:
    report = merge([record for outcome in outcomes for record in outcome.records])
    failures = [report.script_error, *(outcome.failure for outcome in outcomes)]
    interruption = next(filter(None, (outcome.interruption for outcome in outcomes)), None)
    return replace(
        report,
        script_error=next(filter(None, failures), None),
        incomplete=interruption or report.incomplete,
        restored=[restored for outcome in outcomes for restored in outcome.restored],
    )


def _earliest_of_shared(touched: list[dict[str, float]]) -> dict[str, float]:
    times: dict[str, list[float]] = {}
    for each in touched:
        for name, at in each.items():
            times.setdefault(name, []).append(at)
    return {name: min(all_times) for name, all_times in times.items() if len(all_times) > 1}


@contextmanager
def _catching(handle: Callable[[signal.Signals], None]) -> Iterator[None]:
    """A signal must not end this process while the user's files are set aside."""
    numbers = [getattr(signal, name) for name in _ENDING + _PASSED_ON if hasattr(signal, name)]
    previous = {}
    if threading.current_thread() is threading.main_thread():
        for number in numbers:
            if signal.getsignal(number) not in (signal.SIG_IGN, None):  # as under nohup
                previous[number] = signal.signal(number, lambda n, _: handle(signal.Signals(n)))
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def _is_in_foreground() -> bool:
    """The terminal then sends its Ctrl-C to the program too."""
    with suppress(OSError, AttributeError), open("/dev/tty", "rb", buffering=0) as terminal:
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False
