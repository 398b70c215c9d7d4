"""One report for a guarded run, whose stretches of steps are judged one after the other."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from gradproof.analysis import causes, limits
from gradproof.analysis.facts import Analysis
from gradproof.analysis.naming import name_all
from gradproof.analysis.rules import RULES
from gradproof.analysis.summary import summarise, with_sections
from gradproof.report import Finding, Parameter, Report
from gradproof.trace.records import Trace
from gradproof.trace.training import Leaf, bits, union

_QUIET = [rule.name for rule in RULES.values() if not rule.traits.needs_operations]
_OF_WHOLE_RUN = [rule.name for rule in RULES.values() if rule.traits.of_whole_run]
_MOST_FINDINGS = 100

Keeps = Callable[[Finding], bool]


@dataclass(frozen=True)
class FindingHistory:
    """What all the stretches so far have shown. Each method returns a new one."""

    first: Report | None = None  # of the first steps, with the flow and the terms
    findings: list[tuple[Finding, int]] = field(default_factory=list)  # with their leaves
    parameters: dict[Leaf, Parameter] = field(default_factory=dict)
    unrecorded_from: int = 0  # the first step after the last that was recorded

    def with_recorded(self, trace: Trace, keeps: Keeps, onset: int) -> FindingHistory:
        """`onset` is the step of the change for which recording began again."""
        analysis, report = Analysis(trace), summarise(trace, keeps)
        parameters = dict(self.parameters)
        for leaf, new in zip(analysis.shown, report.parameters, strict=True):
            old = parameters.setdefault(leaf, new)
            if new.state in ("starved", "updated") and new.state != old.state:
                parameters[leaf] = new
        findings = [replace(f, step=self._began(f, trace, onset)) for f in report.findings]
        merged = self._merged(analysis, findings)
        return FindingHistory(self.first or report, merged, parameters, trace.step)

    def _began(self, finding: Finding, trace: Trace, onset: int) -> int:
        """A rule can only say where the recording began, or had ended. The guard knows more."""
        step = finding.step or trace.first_step
        if not onset or RULES[finding.rule].traits.exact_step:
            return step
        is_unmeasured = not trace.rounds and step == self.unrecorded_from  # updates by hand
        if is_unmeasured or onset < step <= trace.first_step + 1:
            return onset
        return trace.met_before.get(step, step)

    def with_unrecorded(self, trace: Trace, keeps: Keeps) -> FindingHistory:
        analysis = Analysis(trace)
        findings = [finding for _, finding in causes.choose(analysis, keeps, _QUIET)]
        return replace(self, findings=self._merged(analysis, findings))

    def _merged(self, analysis: Analysis, findings: list[Finding]) -> list[tuple[Finding, int]]:
        """Each is said once. A note is upgraded only if its rule gains evidence from more steps."""
        leaf_of = {name: leaf for leaf, name in analysis.name_of.items()}
        merged = list(self.findings)
        for new in findings:
            leaves = bits(leaf_of[name] for name in new.parameters if name in leaf_of)
            same = next((pair for pair in self.findings if _place(pair[0]) == _place(new)), None)
            if same is None and not self._accounts_for(new, leaves):
                merged.append((new, leaves))
            elif same in merged and _escalates(same[0], new):
                merged[merged.index(same)] = new, leaves
        return sorted(merged, key=lambda pair: pair[0].sort_key)[:_MOST_FINDINGS]

    def _accounts_for(self, new: Finding, leaves: int) -> bool:
        earlier = union(
            mask
            for old, mask in self.findings
            if (RULES[old.rule].traits.not_training or old.rule == "non-finite")
            and (old.fails or (old.rule == new.rule and old.sort_key <= new.sort_key))
        )
        return RULES[new.rule].traits.not_training and bool(leaves) and not leaves & ~earlier

    def report(self, trace: Trace, keeps: Keeps) -> Report:
        analysis = Analysis(trace)
        trained = {f.model for f in trace.leaves if f.has_moved or (f.trainable and f.optimizers)}
        analysis.name_of = name_all(dict.fromkeys([*self.parameters, *trace.leaves]), trained)
        first = self.first or Report()
        report = replace(first, findings=[finding for finding, _ in self.findings])
        if trace.first_step == 1 and self.first is not None:  # all of it was recorded
            return with_sections(report, analysis)
        errors = union(mask for finding, mask in self.findings if finding.severity == "error")
        report = replace(
            report,
            steps=trace.step - 1,
            backward_calls=trace.earlier_passes + trace.backward_calls,
            parameters=[
                replace(each, name=analysis.name_of[leaf], module=analysis.module_of(leaf))
                for leaf, each in self.parameters.items()
            ],
            unobserved=list(dict.fromkeys([*first.unobserved, *trace.unobserved])),
            script_error=trace.crash or None,
            incomplete=limits.why_incomplete(analysis),
            left_out=limits.left_out(analysis, errors),
        )
        if not any(finding.is_shown for finding in report.findings):
            trends = [finding for _, finding in causes.choose(analysis, keeps, _OF_WHOLE_RUN)]
            report = replace(report, findings=trends + report.findings)
        return with_sections(report, analysis)


def _place(finding: Finding) -> tuple[str, str, int]:
    return finding.rule, finding.location.file, finding.location.line


def _escalates(old: Finding, new: Finding) -> bool:
    return not old.fails and new.sort_key < old.sort_key and RULES[new.rule].traits.grows_with_steps
