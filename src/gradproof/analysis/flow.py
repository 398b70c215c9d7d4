"""Which module feeds which, and where a cut stands between them."""

from __future__ import annotations

from gradproof.analysis.claims import Claim
from gradproof.analysis.cut_uses import CutUse
from gradproof.analysis.facts import Analysis
from gradproof.report import LOSS, Flow
from gradproof.trace import optable
from gradproof.trace.records import Backward, Value
from gradproof.trace.training import Leaf

_MOST_NEIGHBOURS = 4  # a residual stream would otherwise link every layer to every later one


def flow(analysis: Analysis, claims: list[Claim]) -> list[Flow]:
    modules = {leaf: analysis.module_of(leaf) for leaf in analysis.shown}
    flows: dict[Flow, None] = {}
    for backward in (*analysis.trace.backwards[:8], *analysis.trace.failed_backward):
        flows.update(dict.fromkeys(_flow_of(backward, modules)))
    for (cut, entry), where in [(claim.cut, claim.location) for claim in claims if claim.cut]:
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
