"""Where a run's words go."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from dataclasses import dataclass

from gradproof.report import Report
from gradproof.runner.files.undo import Settled


@dataclass(frozen=True)
class Callbacks:
    """The runner prints nothing. It calls these."""

    deliver: Callable[[Report], int]  # returns the exit code; a later report replaces an earlier
    progress: Callable[[str], None] = lambda _: None
    say: Callable[[str], None] = lambda _: None
    not_put_back: Callable[[str], None] = warnings.warn  # a file, with the reason
    update: Callable[[Report], None] = lambda _: None  # what a guarded run has found so far

    def tell_of(self, files: Settled) -> None:
        for remark in files.remarks:
            self.say(remark)
        for failure in files.failures:
            self.not_put_back(failure)
