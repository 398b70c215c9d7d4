"""Where a run's words go."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from dataclasses import dataclass

from gradproof.report import Report


@dataclass(frozen=True)
class Audience:
    """The runner prints nothing. It calls these."""

    deliver: Callable[[Report], int]  # returns the exit code; a later report replaces an earlier
    progress: Callable[[str], None] = lambda _: None
    warn: Callable[[str], None] = warnings.warn
    update: Callable[[Report], None] = lambda _: None  # what a guarded run has found so far
