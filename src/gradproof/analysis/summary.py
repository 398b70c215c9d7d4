"""From a trace to a report: the findings, and what was proved beside them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from gradproof import plugins
from gradproof.analysis import causes, limits
from gradproof.analysis.claims import Claim
from gradproof.analysis.facts import Analysis
from gradproof.analysis.flow import flow
from gradproof.analysis.places import at
from gradproof.report import Finding, Parameter, ParameterState, Related, Report
from gradproof.source.sites import Instruction
from gradproof.trace.records import Cut, Trace, Value
from gradproof.trace.training import Leaf, union

_LONGEST_PATH = 30  # lines


def summarise(trace: Trace, keeps: Callable[[Finding], bool]) -> Report:
    analysis = Analysis(trace)
    chosen = causes.choose(analysis, keeps)
    claims = [claim for claim, _ in chosen]
    paths, stops = _paths(trace), _stops(analysis, claims)
    accounted_for = union(c.leaves | c.explains for c in claims if c.severity == "error")
    report = Report(
        steps=trace.steps,
        backward_calls=trace.backward_calls,
        findings=[finding for _, finding in chosen],
        parameters=[
            _parameter(analysis, leaf, paths.get(leaf, []), stops.get(leaf))
            for leaf in analysis.shown
        ],
        unobserved=[*trace.unobserved, *limits.unmeasured(analysis)],
        deliberate_stops=_deliberate_stops(trace, claims),
        flow=flow(analysis, claims),
        script_error=trace.crash or None,
        incomplete=limits.why_incomplete(analysis),
        left_out=limits.left_out(analysis, accounted_for),
    )
    return with_sections(report, analysis)


def with_sections(report: Report, analysis: Analysis) -> Report:
    """Let each check add its own part. A guard calls this again as the run goes on."""
    for section in plugins.modules("section"):
        try:
            report = section.add_to(report, analysis)
        except Exception as error:
            analysis.trace.note_failure(f"the section on {section.__name__.split('.')[-2]}", error)
            unobserved = dict.fromkeys([*report.unobserved, *analysis.trace.unobserved])
            report = replace(report, unobserved=list(unobserved))
    return report


def _deliberate_stops(trace: Trace, claims: list[Claim]) -> int:
    cuts = trace.cuts_reaching_loss.values()
    lines = {_line(cut) for cut in cuts if not (cut.doubtful or cut.site.third_party)}
    return len(lines - {_line(claim.cut[0]) for claim in claims if claim.cut})


def _line(cut: Cut) -> tuple[str, int]:
    return cut.site.location.file, cut.site.location.line


def _stops(analysis: Analysis, claims: list[Claim]) -> dict[Leaf, Related]:
    """Where the gradient ends, for each leaf that it does not reach."""
    stops: dict[Leaf, Related] = {}
    for claim in reversed(claims):
        if claim.stop is not None:
            leaves = claim.explains & ~claim.leaves or claim.leaves
            stops.update(dict.fromkeys(analysis.trace.each(leaves), claim.stop))
    return stops


def _parameter(
    analysis: Analysis, leaf: Leaf, path: list[Related], stop: Related | None
) -> Parameter:
    reached = bool(leaf.bit & analysis.has_gradient)
    state: ParameterState = "reached" if reached else "idle" if leaf.trainable else "frozen"
    if stop or leaf.bit & analysis.starved:
        state = "starved"
        used = [Related("it is used", at(leaf.first_use))] if leaf.first_use else []
        path = [step for step in used if not stop or step.location != stop.location]
        path += [stop] if stop else []
    elif (leaf.updated or _master_moves(analysis, leaf)) and (leaf.nonzero_at or not reached):
        state = "updated"
    name, module, model = analysis.name_of[leaf], analysis.module_of(leaf), leaf.model
    return Parameter(
        name,
        module,
        list(leaf.shape),
        state,
        reached,
        leaf.norms,
        path,
        model.name if model else None,
    )


def _master_moves(analysis: Analysis, leaf: Leaf) -> bool:
    masters = analysis.trace.each(analysis.masters if leaf.bit & analysis.working_copies else 0)
    return any(master.updated for master in masters)


def _paths(trace: Trace) -> dict[Leaf, list[Related]]:
    """For each leaf, the user's lines along one path to a loss."""
    paths: dict[Leaf, list[Related]] = {}
    for backward in sorted(trace.backwards, key=lambda backward: not backward.used):
        end = Related("backward starts", at(backward.site))
        routes: dict[Value, tuple[Instruction, ...]] = dict.fromkeys(backward.roots, ())
        for value in backward.values:
            route = routes.get(value, ())
            if value.leaf is not None and value.leaf not in paths:
                paths[value.leaf] = [*_lines(route), end]
            if value.site.instruction not in route:
                route = (value.site.instruction, *route[-_LONGEST_PATH:])
            for source in value.inputs:
                routes.setdefault(source, route)
    return paths


def _lines(route: tuple[Instruction, ...]) -> list[Related]:
    by_line = {
        (instruction.file, instruction.location.line): instruction
        for instruction in reversed(route)
    }
    instructions = list(by_line.values())[::-1]
    return [
        Related("it flows on" if i else "it is used", at(s)) for i, s in enumerate(instructions)
    ]
