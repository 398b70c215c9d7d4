"""What `--trials` may change in a run, and the line behind each."""

from __future__ import annotations

from dataclasses import dataclass, field

from gradproof.analysis.facts import Analysis
from gradproof.analysis.places import at
from gradproof.checks.learning.evidence import LARGE_INPUT, runs
from gradproof.source.location import Location


@dataclass
class Suspects:
    """By the kind of change: "rate", "data", "weights", "schedule" or "clip"."""

    lines: dict[str, Location] = field(default_factory=dict)
    is_far_out: bool = False  # the data's scale is a signal by itself


def suspects(analysis: Analysis) -> Suspects:
    found = Suspects()
    for run in runs(analysis)[:1]:
        schedule, history = run.history.schedule, run.history
        odd = [layer for layer in run.inputs if not 0.03 < (layer.input_rms or 1) < 5]
        is_odd_target = run.line and not 0.03 < (run.target_rms or 1) < 5
        has_fallen = (history.latest.rate or 0) < 0.1 * history.peak_rate
        sites = {
            "rate": run.site,
            "data": odd[0].fed_at or odd[0].site
            if odd
            else run.line and is_odd_target and run.line.site,
            "weights": next(filter(None, (layer.initialised for layer in run.layers)), None),
            "schedule": has_fallen
            and (schedule.stepped or schedule.made if schedule else run.site),
            "clip": next(iter(analysis.trace.clips), None),
        }
        found.lines = {kind: at(site) for kind, site in sites.items() if site}
        sizes = [run.target_rms or 0, *(layer.input_rms or 0 for layer in run.inputs)]
        found.is_far_out = max(sizes) >= LARGE_INPUT
    return found
