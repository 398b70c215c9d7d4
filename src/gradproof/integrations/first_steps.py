"""What the callbacks share: start with the run, report once, and leave."""

from __future__ import annotations

import atexit
import sys

from gradproof import config
from gradproof.report import Report, formats
from gradproof.report.terminal.screen import Screen
from gradproof.report.wording import without_traceback
from gradproof.watcher import Watcher


class FirstSteps:
    def __init__(self, steps: int | None = None, *, raise_for_findings: bool = False) -> None:
        """Watch `steps` optimizer steps, print the report on stderr, and keep it in `.report`.

        `steps` defaults to the project's setting, or 10. With `raise_for_findings`, an error or
        a warning ends the run with `GradientError`.
        """
        if steps is not None and (type(steps) is not int or steps < 1):
            raise ValueError(f"steps: expected a whole number of at least 1, got {steps!r}")
        self._settings = config.load()
        self._steps = steps or self._settings.steps or config.DEFAULT_STEPS
        self._raises = raise_for_findings
        self._prints = True
        self._watcher: Watcher | None = None
        self.report: Report | None = None

    def _start(self, is_main_process: bool) -> None:
        self.stop()
        self.report = None
        self._prints = is_main_process
        self._watcher = Watcher(self._steps, on_report=self._keep, settings=self._settings)
        self._watcher.start()
        atexit.register(self.stop)  # not every trainer says when a run has crashed

    def _keep(self, report: Report) -> None:
        self.report = report
        self._watcher = None  # trainers copy and pickle their callbacks
        atexit.unregister(self.stop)
        if self._prints:
            text = formats.text(without_traceback(self.report), Screen.of(sys.stderr))
            print(f"\n{text}", file=sys.stderr)

    def stop(self, error: BaseException | None = None) -> None:
        """Stop watching now, and report. `error` is the exception that ended the run, if any."""
        if self._watcher is not None:
            self._watcher.stop(error)

    def _enforce(self) -> None:
        """Called between steps, where the trainer is ready for an exception."""
        if self._raises and self.report is not None:
            self.report.raise_for_findings()
