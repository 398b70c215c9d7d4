"""gradproof's own runs of the program. They are silent, and leave no file changed."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from dataclasses import replace

from gradproof.analysis.rules import RULES
from gradproof.report import Finding, Report
from gradproof.runner.callbacks import Callbacks
from gradproof.runner.cures import with_trials
from gradproof.runner.exchange import Plan, Record
from gradproof.runner.job import Job
from gradproof.runner.outcome import Outcome, report_of
from gradproof.runner.prove import prove
from gradproof.runner.script import Command, Script

_FOUND_EAGERLY = "it is inside compiled code, and was found by a second run with --eager"


def run_trial(
    target: Script | Command,
    plan: Plan,
    callbacks: Callbacks,
    signalled: Callable[[], str | None] = lambda: None,
    seconds: float = math.inf,
    on_progress: Callable[[str], None] = lambda _: None,
) -> Outcome:
    """Run `target` silently until it has seen enough, stop it, and put its files back.

    `signalled` gives the name of a signal that should end the run, once there is one.
    `on_progress` gets each new text that the observer gives to `Listener.progressed`.
    """
    if interrupter := signalled():
        return Outcome([], interruption=f"the run was interrupted by {interrupter}")
    shown = ""

    def is_over() -> bool:
        nonlocal shown
        if job.progress not in ("", shown):
            on_progress(shown := job.progress)
        return job.is_ready() or bool(signalled())

    with Job(target, replace(plan, is_trial=True, keep_going=False), callbacks.say) as job:
        is_in_time = job.wait(is_over, seconds)
        job.stop()
        callbacks.tell_of(job.undo_files())
        return Outcome.of(job, signalled() if is_in_time else "its time limit")


class Trials:
    """`signalled` gives the name of the signal that ends them, once there is one."""

    def __init__(
        self,
        target: Script | Command,
        callbacks: Callbacks,
        signalled: Callable[[], str | None],
        is_whole_job: bool = True,
    ) -> None:
        self._target, self._callbacks, self._signalled = target, callbacks, signalled
        self._is_whole_job = is_whole_job  # one rank can't start the others
        self._started = time.monotonic()
        self._patience = math.inf  # seconds for one, once the first run has shown what is usual

    def report(self, plan: Plan) -> Report:
        outcome = self.run(plan)
        report = report_of([outcome], plan.settings)
        return plan.settings.apply(self.refine(report, outcome.records, plan))

    def refine(self, report: Report, records: list[Record], plan: Plan) -> Report:
        """The report of a run under `plan`, with what further runs can add to it."""
        self._patience = min(self._patience, 60 + 3 * (time.monotonic() - self._started))
        is_blind = any(record.has_compiled for record in records) and not plan.eager
        can_look = self._is_whole_job and not plan.keep_going
        if is_blind and can_look and any(map(_is_unlocated, report.findings)):
            self._callbacks.progress("looking inside compiled code: running again with --eager")
            eager = self.run(replace(plan, eager=True))
            report = _located(report, report_of([eager], plan.settings))
        if plan.trials and self._is_whole_job:
            report = with_trials(report, plan, self._run_for_longer, self._callbacks.progress)
            if interrupter := self._signalled():
                learning = report.learning and replace(report.learning, remark=None)
                reason = f"the trials were interrupted by {interrupter}"
                report = replace(report, learning=learning, incomplete=reason)
        if not plan.prove:
            return report
        return prove(
            report,
            records,
            lambda probe: self.run(replace(plan, observer=probe)).records,
            self._callbacks.progress,
        )

    def _run_for_longer(self, plan: Plan, on_progress: Callable[[str], None]) -> Outcome:
        seconds = 10 * self._patience
        return run_trial(self._target, plan, self._callbacks, self._signalled, seconds, on_progress)

    def run(self, plan: Plan) -> Outcome:
        """A `run_trial` of the target, with a time limit once `refine` has seen a first run."""
        return run_trial(self._target, plan, self._callbacks, self._signalled, self._patience)


def _is_unlocated(finding: Finding) -> bool:
    """From outside, a cut in compiled code looks like a parameter that is unused or gets zeros."""
    return finding.fails and RULES[finding.rule].traits.hidden_by_compile


def _located(report: Report, eager: Report) -> Report:
    """Each unlocated finding gives way to those of the eager run that cover its parameters."""
    findings: list[Finding] = []
    for finding in report.findings:
        starved = set(finding.parameters)
        causes = [f for f in eager.findings if f.fails and starved.intersection(f.parameters)]
        covered = {name for cause in causes for name in cause.parameters}
        if _is_unlocated(finding) and causes and starved <= covered and finding not in causes:
            found = [replace(cause, details=[*cause.details, _FOUND_EAGERLY]) for cause in causes]
        else:
            found = [finding]
        findings += [each for each in found if each not in findings]
    return replace(report, findings=findings)
