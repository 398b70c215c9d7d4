"""`watch()`: capture, then the rules, then a report."""

from __future__ import annotations

import linecache
import time
import traceback
import warnings
from collections.abc import Callable
from types import TracebackType

import torch

from gradproof.analysis import limits
from gradproof.analysis.summary import summarise
from gradproof.capture.hooks.context import Options
from gradproof.capture.session import Session
from gradproof.report import Report
from gradproof.trace.records import Trace
from gradproof.trace.training import Optimizer

__all__ = ["Options", "Watcher", "watch"]

# An optimizer that never steps would otherwise be watched for ever.
_BACKWARDS_PER_STEP = 256
_MOST_SKIPS = 64  # by a GradScaler, in a row
_LONGEST_WAIT_STEPS = 1000
_LONGEST_WAIT_SECONDS = 30


class Watcher:
    """Watches between `start()` and `stop()`, or inside a `with` block."""

    def __init__(
        self,
        options: Options,
        on_step: Callable[[int], None] | None = None,
        on_report: Callable[[Report], None] | None = None,
        on_wait: Callable[[str], None] | None = None,
    ) -> None:
        steps = options.steps
        if steps is not None and (not isinstance(steps, int) or steps < 1):
            raise ValueError(f"steps: expected a positive integer or None, got {steps!r}")
        self._limit = steps
        self._settings = options.settings
        self._on_step = on_step
        self._on_report = on_report
        self._patience = _Patience(on_wait)
        self._late: set[Optimizer] = set()  # those that have been waited for
        self._session = Session(options, self._progressed, self.stop)
        self._started = False
        self._steps = 0
        self._report: Report | None = None

    @property
    def active(self) -> bool:
        return self._session.active

    @property
    def report(self) -> Report:
        """What was found. While it is still watching, what was found so far."""
        if self._report is not None:
            return self._report
        self._session.catch_up()
        return self._summarise()

    @property
    def trace(self) -> Trace:
        return self._session.trace

    def start(self) -> None:
        if self._started:
            raise RuntimeError("a watcher is used once; call gradproof.watch() for a new one")
        self._started = True
        linecache.checkcache()  # a file may have been edited since it was last read
        self._session.start()

    def stop(self, error: BaseException | None = None) -> None:
        """Remove every hook and patch. `error` is the exception that ended the code, if any."""
        if self._report is not None:
            return
        if isinstance(error, Exception):
            self._session.crashed(error)
        self._session.stop(has_failed=error is not None)
        self._report = self._summarise()
        if self._report.internal_error is not None:
            reason = self._report.internal_error.strip().splitlines()[-1]
            message = f"gradproof failed and has stopped watching; your code goes on ({reason})"
            with warnings.catch_warnings(action="always"):  # never an error, whatever the filters
                warnings.warn(message, RuntimeWarning, stacklevel=1)
        self._deliver(self._report)

    def __enter__(self) -> Watcher:
        self.start()
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self.stop(error)

    def _summarise(self) -> Report:
        trace, failure = self.trace, self._session.failure
        if failure is None:
            try:
                return self._settings.apply(self._judge())
            except Exception:
                failure = traceback.format_exc()
        return Report(trace.steps, trace.backward_calls, internal_error=failure)

    def _judge(self) -> Report:
        return summarise(self.trace, self._settings.keeps)

    def _deliver(self, report: Report) -> None:
        if self._on_report is not None:
            self._on_report(report)

    def _progressed(self) -> None:
        trace, steps = self.trace, self.trace.steps
        if steps != self._steps:
            self._steps = steps
            if self._on_step is not None:
                self._on_step(steps)
        if self._has_seen_enough():
            trace.cut_short = True
            self.stop()

    def _has_seen_enough(self) -> bool:
        trace, limit = self.trace, self._limit
        if limit is None:
            return False
        if trace.steps >= limit:
            return not self._waits()
        if trace.whole_script and not trace.rounds and trace.backward_calls >= limit:
            if limits.forgotten(trace):
                return True
        return trace.backward_calls >= limit * _BACKWARDS_PER_STEP or any(
            optimizer.skips_in_a_row >= _MOST_SKIPS for optimizer in trace.optimizers[:8]
        )

    def _waits(self) -> bool:
        """Under `gradproof run` the steps are a least number: what has not begun is waited for."""
        if not self.trace.whole_script:
            return False
        self._session.look_at(limits.yet_to_step(self.trace))
        return self._patience.waits(self.trace, limits.awaited(self.trace, self._late))


class _Patience:
    """Bounds the waiting. Ranks go by the count alone, so that they all stop together."""

    def __init__(self, on_wait: Callable[[str], None] | None) -> None:
        self._on_wait = on_wait
        self._began: tuple[int, float] | None = None

    def waits(self, trace: Trace, awaited: str) -> bool:
        if not awaited:
            return False
        step, second = self._began = self._began or (trace.steps, time.monotonic())
        is_alone = not (torch.distributed.is_available() and torch.distributed.is_initialized())
        is_late = is_alone and time.monotonic() - second > _LONGEST_WAIT_SECONDS
        trace.has_waited = is_late or trace.steps - step >= _LONGEST_WAIT_STEPS
        if self._on_wait is not None and not trace.has_waited:
            self._on_wait(f"waiting for {awaited}")
        return not trace.has_waited


def watch(
    *,
    steps: int | None = None,
    on_step: Callable[[int], None] | None = None,
    on_report: Callable[[Report], None] | None = None,
) -> Watcher:
    """Watch any code for broken gradients, without changing what it computes.

    >>> import gradproof, torch
    >>> model = torch.nn.Linear(4, 1)
    >>> with gradproof.watch() as watched:
    ...     model(torch.ones(4)).sum().backward()
    >>> watched.report.status
    'clean'

    With `steps`, watching ends by itself after that many steps of the busiest optimizer.
    `on_step` is given the number of each step, and `on_report` the report when watching ends.
    """
    return Watcher(Options(steps), on_step, on_report)
