"""Says so if the ranks can't be compared."""

from __future__ import annotations

from dataclasses import replace

from gradproof.analysis.facts import Analysis
from gradproof.checks.ranks.records import Replication
from gradproof.report import Report


def add_to(report: Report, analysis: Analysis) -> Report:
    trace, replication = analysis.trace, analysis.trace.run_records[Replication]
    is_compared = trace.whole_script and (replication.series or not trace.steps)
    if is_compared or not (replication.wrappers and trace.backward_calls):
        return report
    why = (
        "no optimizer was seen to step"
        if trace.whole_script
        else "only `gradproof run` compares them"
    )
    unobserved = dict.fromkeys([*report.unobserved, f"whether the ranks agree: {why}"])
    return replace(report, unobserved=list(unobserved))
