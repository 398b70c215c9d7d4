"""The report's part on the loss and the learning rate."""

from __future__ import annotations

import math
from dataclasses import replace

from gradproof.analysis.facts import Analysis
from gradproof.checks.learning.evidence import Run, runs
from gradproof.checks.trends.records import Samples
from gradproof.report import Report
from gradproof.report.learning import Curve, Learning

_MOST_CURVES = 4
_TRY_TRIALS = "near chance so far, as is usual this early; --trials tells whether it can learn"


def add_to(report: Report, analysis: Analysis) -> Report:
    shown = [run for run in runs(analysis) if any(p.loss == p.loss for p in run.history.points)]
    shown = shown[:_MOST_CURVES]
    if not shown or (len(shown) == 1 and shown[0].history.count < 2):
        return report
    trace = analysis.trace
    is_short = trace.whole_script and trace.cut_short and not trace.run_records[Samples]
    is_open = is_short and len(shown) == 1 and shown[0].is_flat and report.verdict == "ok"
    curves = [_curve(run, shown) for run in shown]
    return replace(report, learning=Learning(curves, remark=_TRY_TRIALS if is_open else None))


def _curve(run: Run, everyone: list[Run]) -> Curve:
    optimizer, points = run.history.optimizer, run.history.points
    name = optimizer.kind if optimizer else "the updates by hand"
    if len(everyone) > 1 and run.site:
        name += f" (line {run.site.location.line})"
    labels = sum(line.labels for line in run.lines)
    trained = sum(line.trained_labels for line in run.lines)
    return Curve(
        name,
        [point.step for point in points],
        [point.loss if math.isfinite(point.loss) else None for point in points],
        [point.rate for point in points],
        run.chance,
        trained / labels if trained < labels else None,
    )
