"""From a trace to a report: the findings, and what was proved beside them."""

from __future__ import annotations

import os
from collections.abc import Callable

from gradproof.analysis import rules
from gradproof.analysis.evidence.analysis import Analysis, at
from gradproof.analysis.evidence.cut_uses import CutUse
from gradproof.report import LOSS, Finding, Flow, Parameter, ParameterState, Related, Report
from gradproof.source.location import Location
from gradproof.source.sites import Instruction
from gradproof.trace import optable
from gradproof.trace.records import Backward, Cut, Leaf, Trace, Value

_LONGEST_PATH = 30  # lines
_MOST_NEIGHBOURS = 4  # a residual stream would otherwise link every layer to every later one


def summarise(trace: Trace, keeps: Callable[[Finding], bool]) -> Report:
    analysis = Analysis(trace)
    findings = rules.judge(analysis, keeps)
    paths = _paths(trace)
    meant = [
        cut
        for cut in trace.cuts_reaching_loss.values()
        if not (cut.doubtful or cut.site.third_party)
    ]
    stops = set(map(_line, meant)) - {_line(cut) for cut, _, _ in analysis.broken}
    return Report(
        steps=trace.steps,
        backward_calls=trace.backward_calls,
        findings=findings,
        parameters=[_parameter(analysis, leaf, paths.get(leaf, [])) for leaf in analysis.shown],
        unobserved=[*trace.unobserved, *_waiting(analysis)],
        deliberate_stops=len(stops),
        flow=_flow(analysis),
        script_error=trace.crash or None,
    )


def _line(cut: Cut) -> tuple[str, int]:
    return cut.site.location.file, cut.site.location.line


def _waiting(analysis: Analysis) -> list[str]:
    """Optimizers whose turn had not come; nothing is known about their parameters."""
    trained = analysis.expected_to_train if analysis.stepped else 0
    return [
        f"the updates of {optimizer.kind}"
        + (f" (made at {_short(optimizer.made.location)})" if optimizer.made else "")
        + ", which did not step while it was watched"
        for optimizer in analysis.trace.optimizers
        if not optimizer.steps and optimizer.leaves & ~trained & ~analysis.explained
    ]


def _short(where: Location) -> str:
    return f"{os.path.basename(where.file)}:{where.line}"


def _parameter(analysis: Analysis, leaf: Leaf, path: list[Related]) -> Parameter:
    name = analysis.name_of[leaf]
    reached = bool(leaf.bit & analysis.has_gradient)
    state: ParameterState = "reached" if reached else "idle" if leaf.trainable else "frozen"
    if leaf in analysis.stops or leaf.bit & analysis.starved:
        state = "starved"
        stop = analysis.stops.get(leaf)
        used = [Related("it is used", at(leaf.first_use))] if leaf.first_use else []
        path = [step for step in used if not stop or step.location != stop.location]
        path += [stop] if stop else []
    elif leaf.updated and (leaf.nonzero or not reached):
        state = "updated"
    model = leaf.model.name if leaf.model else None
    return Parameter(
        name, _module(analysis, leaf), list(leaf.shape), state, reached, leaf.norms, path, model
    )


def _module(analysis: Analysis, leaf: Leaf) -> str:
    name = analysis.name_of[leaf]
    return (leaf.model and name.rpartition(".")[0]) or name


def _paths(trace: Trace) -> dict[Leaf, list[Related]]:
    """For each leaf, the user's lines along one road to a loss."""
    paths: dict[Leaf, list[Related]] = {}
    for backward in sorted(trace.backwards, key=lambda backward: not backward.used):
        end = Related("backward starts", at(backward.site))
        roads: dict[Value, tuple[Instruction, ...]] = dict.fromkeys(backward.roots, ())
        for value in backward.values:
            road = roads.get(value, ())
            if value.leaf is not None and value.leaf not in paths:
                paths[value.leaf] = [*_lines(road), end]
            if value.site.instruction not in road:
                road = (value.site.instruction, *road[-_LONGEST_PATH:])
            for source in value.inputs:
                roads.setdefault(source, road)
    return paths


def _lines(road: tuple[Instruction, ...]) -> list[Related]:
    by_line = {
        (instruction.file, instruction.location.line): instruction for instruction in reversed(road)
    }
    instructions = list(by_line.values())[::-1]
    return [
        Related("it flows on" if i else "it is used", at(s)) for i, s in enumerate(instructions)
    ]


def _flow(analysis: Analysis) -> list[Flow]:
    """Which module feeds which, with the cuts that were found."""
    modules = {leaf: _module(analysis, leaf) for leaf in analysis.shown}
    flows: dict[Flow, None] = {}
    for backward in (*analysis.trace.backwards[:8], *analysis.trace.failed_backward):
        flows.update(dict.fromkeys(_flow_of(backward, modules)))
    for cut, entry, where in analysis.broken:
        behind = [leaf for leaf in analysis.trace.each(cut.leaves) if leaf in modules]
        behind.sort(key=lambda leaf: leaf.first_used_at)
        names = list(dict.fromkeys(modules[leaf] for leaf in behind))
        known = {(flow.source, flow.target) for flow in flows}
        flows.update(
            (Flow(*pair), None) for pair in zip(names, names[1:], strict=False) if pair not in known
        )
        if names:
            flows[Flow(names[-1], _next_module(entry, modules), where)] = None
    return list(flows)


def _owners(value: Value, modules: dict[Leaf, str]) -> list[str]:
    leaves = (source.leaf for source in value.inputs if source.leaf is not None)
    return list(dict.fromkeys(modules[leaf] for leaf in leaves if leaf in modules))


def _flow_of(backward: Backward, modules: dict[Leaf, str]) -> list[Flow]:
    pairs: dict[tuple[str, str], None] = {}
    nearest: dict[Value, tuple[str, ...]] = {}
    for value in reversed(backward.values):
        before = [name for source in value.inputs for name in nearest.get(source, ())]
        owners = _owners(value, modules)
        if owners and value.op != optable.UNSEEN:
            pairs.update(dict.fromkeys((name, owners[0]) for name in before))
            pairs.update(dict.fromkeys(zip(owners, owners[1:], strict=False)))
            before, owners = [], owners[-1:]
        nearest[value] = tuple(dict.fromkeys([*before, *owners]))[-_MOST_NEIGHBOURS:]
    pairs.update(dict.fromkeys((n, LOSS) for root in backward.roots for n in nearest.get(root, ())))
    return [Flow(*pair) for pair in pairs if pair[0] != pair[1]]


def _next_module(entry: CutUse | None, modules: dict[Leaf, str]) -> str:
    """The first module that a value passes through after it comes back."""
    if entry is None or entry.consumer is None:
        return LOSS
    after = {entry.consumer}
    for value in reversed(entry.backward.values):
        if value in after or not after.isdisjoint(value.inputs):
            after.add(value)
            if owners := _owners(value, modules):
                return owners[0]
    return LOSS
