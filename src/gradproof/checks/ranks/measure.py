"""What one rank can see of data-parallel training. Nothing here talks to another rank."""

from __future__ import annotations

from gradproof.checks.ranks.measure_collectives import Collectives
from gradproof.checks.ranks.measure_weights import RankSamples

CHECKS = [RankSamples, Collectives]
