"""Makes gradproof's own runs of a program start alike."""

from __future__ import annotations

import random

from gradproof._torch.patches import OnImport


def seed_all() -> None:
    """Call it before the program's first line, so that the program's own seeds win."""
    random.seed(0)
    OnImport("numpy.random", lambda numpy_random: numpy_random.seed(0))
    OnImport("torch", lambda torch: torch.manual_seed(0))
