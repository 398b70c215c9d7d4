"""`--prove`: settle doubtful cuts by running the script again with each one's value changed.

A value that moves the loss and no gradient is a dead loss term. One that moves neither never came
back. One that moves both is a constant that shapes the gradient, which may well be meant.
"""

from __future__ import annotations

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from gradproof.analysis.evidence.analysis import Analysis
from gradproof.analysis.rules import is_ignored
from gradproof.analysis.rules.graph_cut import doubts
from gradproof.report import Finding, Report
from gradproof.runner.script import Script
from gradproof.source.sites import Site
from gradproof.trace.records import Trace

MOST_CUTS = 8  # each costs one run, after two plain ones
_PATIENCE = 3  # times as long as the watched run took

_DEAD = "changing this value moves the loss and no gradient"
_SHAPES = "changing this value moves the gradients too: it acts as a constant, which may be meant"
_UNREACHED = "inconclusive: the value could not be changed in a second run"
_UNRUNNABLE = "inconclusive: run again, the script fails or stalls before its first backward"
_UNREPEATABLE = "inconclusive: two plain runs already differ; seed the script to use --prove"

Log = list[dict[str, Any]]


def prove(report: Report, trace: Trace, script: Script, progress: Callable[[str], None]) -> Report:
    """The report, with its doubtful findings upgraded, dropped, or given a measurement."""
    candidates = [
        pair for pair in doubts(Analysis(trace), report.findings) if not is_ignored(pair[1])
    ]
    if not candidates:
        return report
    unobserved = list(report.unobserved)
    if len(candidates) > MOST_CUTS:
        left = len(candidates) - MOST_CUTS
        unobserved.append(f"{left} more doubtful cuts: --prove tries the first {MOST_CUTS}")
        candidates = candidates[:MOST_CUTS]
    timeout = 60 + _PATIENCE * (time.monotonic() - script.started)
    runs = iter(range(1, len(candidates) + 3))

    def rerun(site: Site | None) -> Log:
        progress(f"proving: run {next(runs)} of {len(candidates) + 2}")
        return _rerun(script, site, trace.backward_calls, timeout)

    plain = rerun(None)
    obstacle = _UNRUNNABLE if not plain else _UNREPEATABLE if plain != rerun(None) else None
    if obstacle:
        unobserved.append(f"the proof of doubtful cuts, which is {obstacle}")
    findings = list(report.findings)
    for site, finding in candidates:
        outcome = obstacle or _compare(plain, rerun(site))
        findings = _settle(findings, finding, outcome)
    findings.sort(key=lambda finding: ("error", "warning", "note").index(finding.severity))
    return replace(report, findings=findings, unobserved=unobserved)


def _settle(findings: list[Finding], doubt: Finding, outcome: str | None) -> list[Finding]:
    others = [finding for finding in findings if finding is not doubt]
    was_reported = len(others) < len(findings)
    if outcome is None or not (was_reported or outcome == _DEAD):
        return others
    settled = replace(doubt, details=[*doubt.details, outcome])
    if outcome == _DEAD:
        fix = settled.fix.removeprefix("nothing, if that is meant; otherwise ")
        settled = replace(
            settled, severity="warning", message="a loss term sends no gradient", fix=fix
        )
    return [*others, settled]


def _compare(plain: Log, nudged: Log) -> str | None:
    """What the first difference was. Later ones only follow from it."""
    for before, after in zip(plain, nudged, strict=False):
        if before["grads"] != after["grads"]:
            return _SHAPES
        if str(before["losses"]) != str(after["losses"]):
            same_throughout = all(
                a["grads"] == b["grads"] for a, b in zip(plain, nudged, strict=False)
            )
            return _DEAD if same_throughout else _SHAPES
    complete = len(nudged) == len(plain) and nudged[-1]["nudged"]
    return None if complete else _UNREACHED


def _rerun(script: Script, site: Site | None, backwards: int, timeout: float) -> Log:
    instruction = site and site.instruction
    with tempfile.TemporaryDirectory() as folder:
        plan, log = Path(folder, "plan.json"), Path(folder, "log.json")
        place = instruction and [
            instruction.file,
            instruction.first_line,
            instruction.offset,
        ]
        what = {"target": script.target, "args": script.args, "module": script.module}
        plan.write_text(
            json.dumps({**what, "place": place, "backwards": backwards, "log": str(log)})
        )
        try:
            subprocess.run(
                [sys.executable, "-m", "gradproof.runner.prove_child", str(plan)],
                cwd=script.folder,
                env={"PYTHONHASHSEED": "0", **script.environment},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                timeout=timeout,
                check=False,
            )
            return list(json.loads(log.read_text()))
        except (subprocess.TimeoutExpired, OSError, ValueError):
            return []
