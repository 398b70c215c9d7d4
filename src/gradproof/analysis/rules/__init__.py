"""The rules. Each reads the trace and returns findings; none imports torch.

A rule is one module with a `find` function. Its docstring is the rule's documentation.
"""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from gradproof.analysis.evidence.analysis import Analysis
from gradproof.analysis.rules import (
    broadcast,
    discrete_op,
    freed_graph,
    graph_cut,
    hidden_write,
    inplace_overwrite,
    non_finite,
    not_optimized,
    step_order,
    unused_parameter,
    wrong_backward,
    zero_gradient,
)
from gradproof.report import Finding
from gradproof.source import syntax


@dataclass(frozen=True)
class Rule:
    name: str
    summary: str
    doc: str
    find: Callable[[Analysis], Iterable[Finding]]


def _rule(
    module_name: str, docstring: str | None, find: Callable[[Analysis], Iterable[Finding]]
) -> Rule:
    doc = inspect.cleandoc(docstring or "")
    return Rule(module_name.rpartition(".")[2].replace("_", "-"), doc.partition("\n")[0], doc, find)


# Causes come before their symptoms: a parameter that one rule explains is left alone by the next.
_IN_ORDER = (
    freed_graph,
    inplace_overwrite,
    non_finite,
    graph_cut,
    discrete_op,
    hidden_write,
    wrong_backward,
    broadcast,
    step_order,
    zero_gradient,
    not_optimized,
    unused_parameter,
)
RULES = {rule.name: rule for rule in (_rule(m.__name__, m.__doc__, m.find) for m in _IN_ORDER)}

_IGNORE = re.compile(r"#\s*gradproof:\s*ignore(?:\[([^\]]*)\]|(?![\w\[]))")
_SEVERITIES = ("error", "warning", "note")


def rule_docs() -> dict[str, str]:
    """The documentation of each rule, by name. Its first line is a summary."""
    return {name: rule.doc for name, rule in RULES.items()}


def judge(analysis: Analysis, keeps: Callable[[Finding], bool]) -> list[Finding]:
    """Every finding, gravest first, one per line."""
    by_line: dict[tuple[str, int], Finding] = {}
    findings = [finding for rule in RULES.values() for finding in rule.find(analysis)]
    for finding in sorted(findings, key=lambda finding: _SEVERITIES.index(finding.severity)):
        if keeps(finding) and not is_ignored(finding):
            by_line.setdefault((finding.location.file, finding.location.line), finding)
    return list(by_line.values())


def is_ignored(finding: Finding) -> bool:
    where = finding.location
    return any(
        match[1] is None or finding.rule in map(str.strip, match[1].split(","))
        for comment in syntax.comments_on(where.file, where.line)
        for match in _IGNORE.finditer(comment)
    )
