"""The report's part on what the predictions depend on."""

from __future__ import annotations

from dataclasses import replace

from gradproof.analysis.facts import Analysis
from gradproof.checks.leaks.records import Probes
from gradproof.report import Report
from gradproof.report.dependence import Dependence


def add_to(report: Report, analysis: Analysis) -> Report:
    found = analysis.trace.run_records[Probes]
    if not (found.shown or found.maps):
        return report
    return replace(report, dependence=Dependence(found.shown, found.maps))
