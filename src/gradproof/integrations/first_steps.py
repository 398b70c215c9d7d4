"""What the callbacks share: start with the run, report once, and leave."""

from __future__ import annotations

import atexit
import sys
from functools import partial

from gradproof import config
from gradproof.checks.trends.records import Samples
from gradproof.guardian import Guard, print_news, print_safely
from gradproof.integrations import metrics
from gradproof.report import Finding, Report, formats
from gradproof.report.terminal.screen import Screen
from gradproof.report.wording import without_traceback
from gradproof.watcher import Options, Watcher


class FirstSteps:
    def __init__(
        self, steps: int | None = None, *, raise_for_findings: bool = False, guard: bool = False
    ) -> None:
        """Watch `steps` optimizer steps, print the report on stderr, and keep it in `.report`.

        `steps` defaults to the project's setting, or 10. With `raise_for_findings`, an error or
        a warning ends the run with `GradientError`. With `guard`, the rest of the run is guarded as
        by `gradproof.guard`, and the report comes at its end. Gradient norms, update ratios and
        findings then also go to the trainer's loggers.
        """
        if steps is not None and (type(steps) is not int or steps < 1):
            raise ValueError(f"steps: expected a whole number of at least 1, got {steps!r}")
        self._settings = config.load()
        self._steps = steps or self._settings.steps or config.DEFAULT_STEPS
        self._raises = raise_for_findings
        self._guards = guard
        self._prints = True
        self._watcher: Watcher | None = None
        self._logged: tuple[object, str] = None, ""
        self.report: Report | None = None

    def _start(self, is_main_process: bool) -> None:
        self.stop()
        self.report = None
        self._prints = is_main_process
        kind = partial(Guard, on_news=self._tell) if self._guards else Watcher
        self._watcher = kind(Options(self._steps, self._settings), on_report=self._keep)
        self._watcher.start()
        atexit.register(self.stop)  # not every trainer says when a run has crashed

    def _tell(self, findings: list[Finding], so_far: Report) -> None:
        """Every process speaks, since a NaN may be on one alone."""
        self.report = so_far
        print_news(findings, so_far)

    def _keep(self, report: Report) -> None:
        self.report = report
        self._watcher = None  # trainers copy and pickle their callbacks
        atexit.unregister(self.stop)
        if self._prints:
            show = formats.closing_text if self._guards else formats.text
            text = show(without_traceback(self.report), Screen.of(sys.stderr))
            print_safely(text)

    def stop(self, error: BaseException | None = None) -> None:
        """Stop watching now, and report. `error` is the exception that ended the run, if any."""
        if self._watcher is not None:
            self._watcher.stop(error)

    def _to_log(self) -> tuple[dict[str, float], str]:
        """Under a guard: the numbers if there are new ones, and the findings if they are new."""
        guard = self._watcher
        if not (isinstance(guard, Guard) and self._prints):
            return {}, ""
        progress = guard.progress, next(reversed(guard.trace.run_records[Samples]), 0)
        if progress == self._logged[0] or (report := guard.so_far()) is None:
            return {}, ""
        before, self._logged = self._logged[1], (progress, metrics.findings_text(report))
        return metrics.scalars(report), self._logged[1] * (self._logged[1] != before)

    def _enforce(self) -> None:
        """Called between steps, where the trainer is ready for an exception."""
        if self._raises and self.report is not None:
            if self.report.status == "findings":
                self.stop()
            self.report.raise_for_findings()
