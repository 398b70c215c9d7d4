"""What a process does with PyTorch: it watches or guards the training."""

from __future__ import annotations

import time
from dataclasses import replace
from typing import Any

from gradproof.analysis.causes import is_ignored
from gradproof.analysis.facts import Analysis
from gradproof.checks.cuts.rule_graph_cut import doubts
from gradproof.checks.learning.suspects import suspects
from gradproof.checks.ranks.export import replica_of
from gradproof.checks.terms.records import Terms
from gradproof.guardian import Guard
from gradproof.report import Finding, Report
from gradproof.runner.exchange import Doubt, Listener, Observation, Place, Plan, Record
from gradproof.watcher import Options, Watcher

_SHORTEST_PAUSE = 5.0  # seconds between a guard's reports; later, a tenth of the time so far
_GOES_ON = "the size of the loss terms: measuring could change a program that goes on"


def observe(plan: Plan, record: Record, listener: Listener) -> Observation:
    if plan.observer is not None:
        return plan.observer.observe(plan, record, listener)
    return (Guarding if plan.guard else Watching)(plan, record, listener)


class Watching:
    """Runs the watcher, and puts what it finds into the process's `record`."""

    def __init__(self, plan: Plan, record: Record, listener: Listener) -> None:
        self._plan, self._record, self._listener = plan, record, listener
        self._is_finishing = False
        self._watcher = self._new_watcher(
            options=Options(
                plan.steps,
                plan.settings,
                eager=plan.eager,
                whole_script=True,
                stops_program=not plan.keep_going,
                terms=plan.terms and not plan.keep_going,
            ),
            on_step=self._stepped,
            on_report=self._reported,
            on_wait=listener.progressed,
        )
        self._watcher.start()

    def _new_watcher(self, **arguments: Any) -> Watcher:
        return Watcher(**arguments)

    def finish(self, error: BaseException | None, is_abrupt: bool, is_alone: bool) -> None:
        """The process ends before the watcher has had enough."""
        self._is_finishing = True
        trace = self._watcher.trace
        trace.cut_short |= is_abrupt
        trace.whole_script = is_alone  # else the updates may well be another process's job
        self._watcher.stop(error)

    def _stepped(self, step: int) -> None:
        if step <= self._plan.steps:  # after that, the watcher says what it waits for
            self._listener.progressed(f"step {step} of {self._plan.steps}")

    def _reported(self, report: Report) -> None:
        self._keep(report)
        if not self._is_finishing:
            self._listener.has_seen_enough()

    def _keep(self, report: Report) -> None:
        if self._plan.terms and self._plan.keep_going:
            report = replace(report, unobserved=[*report.unobserved, _GOES_ON])
        self._record.report = report
        self._record.is_disturbed = self._watcher.trace.run_records[Terms].ran_again
        self._record.has_compiled = self._watcher.trace.compiled
        if report.internal_error is None:
            self._record.replica = replica_of(Analysis(self._watcher.trace))
        if self._plan.prove and report.internal_error is None:
            self._record.doubts = [
                Doubt(Place.of(site.instruction), finding)
                for site, finding in doubts(Analysis(self._watcher.trace), report.findings)
                if not is_ignored(finding)
            ]


class Guarding(Watching):
    """The same for a whole run. What is known so far is put there too, in case of a kill."""

    _first_told = _due = 0.0

    def _new_watcher(self, **arguments: Any) -> Watcher:
        self._guard = Guard(**arguments, fail_fast=self._plan.fail_fast, on_news=self._found)
        return self._guard

    def _stepped(self, step: int) -> None:
        super()._stepped(step)
        if step >= self._plan.steps:
            self._listener.went_on()
            if time.monotonic() >= self._due:
                self._guard._session.context.safely(self._tell_so_far)

    def _tell_so_far(self) -> None:
        if (report := self._guard.so_far()) is not None:
            self._found([], report)
            now = time.monotonic()
            self._first_told = self._first_told or now
            self._due = now + max(_SHORTEST_PAUSE, (now - self._first_told) / 10)

    def _found(self, news: list[Finding], report: Report) -> None:
        self._record.is_interim = True
        self._guard._session.context.safely(self._keep, report)
        self._listener.has_news()

    def _reported(self, report: Report) -> None:
        has_error = any(finding.severity == "error" for finding in report.findings)
        self._record.has_failed_fast = self._plan.fail_fast and has_error and not self._is_finishing
        self._record.is_interim = False
        super()._reported(report)


class Trying(Watching):
    """The same for a run of `--trials`, which also hands back what could be changed."""

    def _keep(self, report: Report) -> None:
        super()._keep(report)
        self._record.result = suspects(Analysis(self._watcher.trace))
