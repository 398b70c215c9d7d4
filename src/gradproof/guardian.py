"""`guard()`: watches the first steps in full, and the rest of the run under cheap checks."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from gradproof._torch import private
from gradproof.analysis import limits
from gradproof.analysis.facts import PATIENCE
from gradproof.analysis.long_run import FindingHistory
from gradproof.capture.guard.monitor import WINDOW
from gradproof.capture.hooks.context import Options, may_add_mode
from gradproof.capture.state.steps import RunningStep
from gradproof.config import DEFAULT_STEPS
from gradproof.report import Finding, GradientError, Report, formats
from gradproof.report.terminal.screen import Screen
from gradproof.watcher import Watcher

_LONGEST_WINDOW = 20  # steps
_MOST_PASSES = 1024  # in a recording window whose optimizer does not step

# Is given the errors and warnings that are new, and the report so far.
OnNews = Callable[[list[Finding], Report], None]


class FailFast(GradientError):
    """Raised into the program by a guard that was asked to stop it at the first error."""

    def __str__(self) -> str:
        """One line, since the finding itself has just been shown."""
        first = next(each for each in self.report.findings if each.severity == "error")
        return f"{first.rule} at {first.location}: {first.message}"


def print_safely(text: str) -> None:
    """A full disk or a closed pipe must not end the training."""
    with suppress(OSError, ValueError):
        print(f"\n{text}", file=sys.stderr, flush=True)


def print_news(findings: list[Finding], report: Report) -> None:
    for finding in findings:
        text = formats.finding_text(finding, report, Screen.of(sys.stderr), os.getcwd())
        print_safely(text)


class Guard(Watcher):
    """The run is cut into stretches, recorded or not, and each is judged by itself."""

    def __init__(
        self,
        options: Options,
        on_step: Callable[[int], None] | None = None,
        on_report: Callable[[Report], None] | None = None,
        on_wait: Callable[[str], None] | None = None,
        *,
        fail_fast: bool = False,
        on_news: OnNews = print_news,
    ) -> None:
        steps = DEFAULT_STEPS if options.steps is None else options.steps
        super().__init__(replace(options, steps=steps, guard=True), on_step, on_report, on_wait)
        self._context = context = self._session.context
        self._monitor = self._session.monitor
        context.before_update = self._before_update if fail_fast else None
        self._fails_fast, self._on_news = fail_fast, on_news
        self._history = FindingHistory()
        self._onset = 0  # of the change for which recording began again
        self._studies_until = 0  # it records just to learn the line of a NaN that has been made
        self._decided_at = 1
        self._judged: object = None  # what the trace had shown when it was last judged
        self._said: list[Finding] = []

    def stop(self, error: BaseException | None = None) -> None:
        if self._report is None and self._context.is_unrecorded:
            self._context.safely(self._monitor.last_look, error)
        super().stop(None if isinstance(error, FailFast) else error)

    @property
    def progress(self) -> object:
        """Changes whenever `so_far` has a new finding."""
        return len(self._history.findings), self._history.first is None

    def so_far(self) -> Report | None:
        """What has been judged, with no wait for the device. None during the first steps."""
        if self._history.first is None:
            return None
        return self._settings.apply(self._history.report(self.trace, self._settings.keeps))

    def _deliver(self, report: Report) -> None:
        self._tell(report)
        super()._deliver(report)

    def _summarise(self) -> Report:
        """If we fail, what has been found before still stands."""
        report = super()._summarise()
        if report.internal_error is None:
            return report
        return replace(report, findings=[finding for finding, _ in self._history.findings])

    def _judge(self) -> Report:
        trace, history = self.trace, self._history
        is_enough = trace.step - trace.first_step >= PATIENCE or trace.raised
        if self._is_recording and (history.first is None or is_enough):
            return self._with_window(is_last=True).report(trace, self._settings.keeps)
        return history.with_unrecorded(trace, self._settings.keeps).report(
            trace, self._settings.keeps
        )

    @property
    def _is_recording(self) -> bool:
        return not (self._context.is_unrecorded or self._studies_until)

    @property
    def _is_line_unknown(self) -> bool:
        """Has a NaN come from code that was never recorded?"""
        return bool(self._monitor.labels.unlocated and self._monitor.nans.spoiled)

    def _with_window(self, is_last: bool) -> FindingHistory:
        """A window is judged as a run that was cut short, unless it was the whole program."""
        trace, was_cut = self.trace, self.trace.cut_short
        trace.cut_short |= not (is_last and self._history.first is None)
        history = self._history.with_recorded(trace, self._settings.keeps, self._onset)
        trace.cut_short = was_cut
        return history

    def _progressed(self) -> None:
        steps = self.trace.step - 1
        if steps > self._steps:
            self._steps = steps
            if self._on_step is not None:
                self._on_step(steps)
        if not (self.trace.running_step or private.in_backward()):
            before = self._history
            self._context.safely(self._decide)
            if self._history is not before:
                self._announce()

    def _decide(self) -> None:
        """Between two steps: judge what has happened, and stop or start recording."""
        trace = self.trace
        is_between, self._decided_at = trace.step != self._decided_at, trace.step
        if self._is_recording and self._window_is_over(is_between):
            self._session.catch_up()
            self._history = self._with_window(is_last=False)
            self._start_afresh()
            self._session.stop_recording()
        elif self._studies_until:
            if not self._monitor.labels.unlocated or trace.step >= self._studies_until:
                self._studies_until, self._monitor.labels.unlocated = 0, []
                self._session.stop_recording()
                self._judge_news()
        elif self._is_line_unknown and may_add_mode():
            self._studies_until = trace.step + PATIENCE
            self._session.start_recording()
        elif self._is_line_unknown and not is_between:
            return  # inside a call of another mode; recording can begin after the step
        elif self._context.is_unrecorded or trace.spoiled:  # else the window will show the rest
            self._judge_news()
            if self._context.is_unrecorded and is_between and not self._monitor.nans.spoiled:
                self._serve_requests()

    def _window_is_over(self, is_between: bool) -> bool:
        trace = self.trace
        if self._history.first is None:
            return self._has_seen_enough()
        steps = trace.step - trace.first_step
        if steps >= _LONGEST_WINDOW or trace.backward_calls >= _MOST_PASSES:
            return True
        is_early = any(0 < optimizer.calls < PATIENCE for optimizer in trace.optimizers[-8:])
        return is_between and steps >= WINDOW and not (is_early or limits.unsettled(trace))

    def _waits(self) -> bool:
        """An optimizer that has yet to step is not waited for: its first step is recorded."""
        self._session.catch_up()
        return self._patience.waits(self.trace, limits.unsettled(self.trace))

    def _serve_requests(self) -> None:
        onset = self._context.requests.take(self.trace.step)
        if onset is not None and may_add_mode():
            self._session.catch_up()
            if self._monitor.nans.spoiled:  # the change has brought a NaN, which comes first
                return
            self._judge_unrecorded()
            self._start_afresh()
            self._onset = onset
            self._session.start_recording()

    def _start_afresh(self) -> None:
        self._session.start_afresh()
        self.trace.has_waited = False

    def _judge_news(self) -> None:
        """Judging takes milliseconds, so a state that lasts is judged as its length doubles."""
        trace = self.trace
        streaks = [
            (each.skips_in_a_row or trace.step - (each.zero_rate_since or trace.step)).bit_length()
            for each in trace.optimizers[-8:]
        ]
        lasting = [length for length in streaks if length > 2]
        news = (
            [each.step for each in trace.non_finite.values()],
            len(trace.non_finite_weights),
            lasting,
        )
        if self._context.needs_analysis or (news != self._judged and any(news)):
            self._context.needs_analysis = False
            self._judge_unrecorded()
        self._judged = news

    def _judge_unrecorded(self) -> None:
        trace, was_cut = self.trace, self.trace.cut_short
        trace.cut_short = True
        self._history = self._history.with_unrecorded(trace, self._settings.keeps)
        trace.cut_short = was_cut

    def _before_update(self, running: RunningStep) -> None:
        self._context.safely(self._context.recorder.readings.deliver, True)
        if running.step.non_finite and not running.step.skipped:
            running.record.add(replace(running.step))  # as if it had been applied
            self._context.safely(self._judge_unrecorded)
            self._announce()

    def _announce(self) -> None:
        if not self.active or all(old in self._said for old, _ in self._history.findings):
            return
        try:
            report = self._settings.apply(self._history.report(self.trace, self._settings.keeps))
        except Exception as error:
            self._context.abort(error)
            return
        self._tell(report)
        self._said = [finding for finding, _ in self._history.findings]
        if self._fails_fast and any(each.severity == "error" for each in report.findings):
            self.stop()
            raise FailFast(self.report)

    def _tell(self, report: Report) -> None:
        if news := [each for each in report.findings if each.fails and each not in self._said]:
            self._said += news
            self._on_news(news, report)


def guard(
    *,
    steps: int | None = None,
    on_step: Callable[[int], None] | None = None,
    on_report: Callable[[Report], None] | None = None,
    fail_fast: bool = False,
) -> Guard:
    """Watch the first `steps` steps in full, ten by default, and all the rest at almost no cost.

    >>> import gradproof, torch
    >>> model = torch.nn.Linear(4, 1)
    >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    >>> with gradproof.guard() as guarded:
    ...     for _ in range(100):
    ...         optimizer.zero_grad()
    ...         model(torch.randn(8, 4)).square().mean().backward()
    ...         optimizer.step()
    >>> guarded.report.status, guarded.report.steps
    ('clean', 100)

    Each error and warning is printed on stderr as soon as it is found. With `fail_fast`, the first
    error raises `GradientError`, before a gradient that is not finite is applied.
    """
    return Guard(Options(steps), on_step, on_report, fail_fast=fail_fast)
