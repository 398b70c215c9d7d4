"""`watch()`: capture, then the rules, then a report."""

from __future__ import annotations

import linecache
import traceback
import warnings
from collections.abc import Callable
from types import TracebackType

from gradproof.analysis.summary import summarise
from gradproof.capture.session import Session
from gradproof.config import Settings
from gradproof.report import Report
from gradproof.trace.records import Trace

# An optimizer that never steps would otherwise be watched for ever.
_BACKWARDS_PER_STEP = 256


class Watcher:
    """Watches between `start()` and `stop()`, or inside a `with` block."""

    def __init__(
        self,
        steps: int | None = None,
        on_step: Callable[[int], None] | None = None,
        on_report: Callable[[Report], None] | None = None,
        *,
        eager: bool = False,
        settings: Settings | None = None,
    ) -> None:
        if steps is not None and (not isinstance(steps, int) or steps < 1):
            raise ValueError(f"steps: expected a positive integer or None, got {steps!r}")
        self._limit = steps
        self._settings = settings or Settings()
        self._on_step = on_step
        self._on_report = on_report
        self._session = Session(self._progressed, self.stop, eager)
        self._ends_program = False  # the runner stops the script when watching ends
        self._started = False
        self._steps = 0
        self._report: Report | None = None

    @property
    def active(self) -> bool:
        return self._session.active

    @property
    def report(self) -> Report:
        """What was found. While it is still watching, what was found so far."""
        return self._report or self._summarise()

    @property
    def _trace(self) -> Trace:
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
        if self._ends_program and error is None:
            self._session.context.safely(self._session.derivatives.finish)
        self._session.stop()
        self._report = self._summarise()
        if self._report.internal_error is not None:
            reason = self._report.internal_error.strip().splitlines()[-1]
            message = f"gradproof failed and has stopped watching; your code goes on ({reason})"
            with warnings.catch_warnings(action="always"):  # never an error, whatever the filters
                warnings.warn(message, RuntimeWarning, stacklevel=1)
        if self._on_report is not None:
            self._on_report(self._report)

    def __enter__(self) -> Watcher:
        self.start()
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self.stop(error)

    def _summarise(self) -> Report:
        trace, failure = self._trace, self._session.failure
        if failure is None:
            try:
                return self._settings.apply(summarise(trace, self._settings.keeps))
            except Exception:
                failure = traceback.format_exc()
        return Report(trace.steps, trace.backward_calls, internal_error=failure)

    def _progressed(self) -> None:
        trace, steps = self._trace, self._trace.steps
        if steps != self._steps:
            self._steps = steps
            if self._on_step is not None:
                self._on_step(steps)
        if self._limit is None:
            return
        before_training = trace.whole_script and trace.names_optimizer and not trace.optimizers
        before_training = before_training and not any(leaf.updated for leaf in trace.leaves)
        enough = steps >= self._limit and not before_training
        if enough or trace.backward_calls >= self._limit * _BACKWARDS_PER_STEP:
            trace.cut_short = True
            self.stop()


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
    return Watcher(steps, on_step, on_report)
