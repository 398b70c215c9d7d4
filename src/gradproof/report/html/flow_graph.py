"""The path from the parameters to the loss: folded to modules, and cropped around the break."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import networkx as nx  # type: ignore[import-untyped,unused-ignore]

from gradproof.report import module_groups, wording
from gradproof.report.model import LOSS, Flow, Report
from gradproof.source.location import Location

_PLAIN_NODES = 9  # unfold this far just to show the model's shape,
_MIXED_NODES = 60  # this far to tell starved modules from healthy ones,
_SHOWN_NODES = 13  # and then keep this many
_FOCUSED_CUTS = 2


@dataclass(frozen=True)
class Node:
    """A box in the picture. `kind` is a parameter state, or one of:

    mixed: partly starved.  plain: has no parameters.  more: stands for what was cropped.
    cut: blamed by a finding.  stop: a cut that is not.  loss.
    """

    kind: str
    label: str
    caption: str = ""
    modules: tuple[str, ...] = field(default=(), hash=False)  # there may be thousands
    target: Node | None = None  # of a cut: one line may cut several paths


# Edges run the way values do. Their "kind" is "live", "dead", "unseen", "cut" or "stop".
Graph: TypeAlias = Any  # a networkx.DiGraph of Nodes


def flow_graph(report: Report) -> Graph:
    faults = [flow for flow in report.flow if flow.cut and _is_blamed(flow.cut, report)]
    nodes = _nodes(report, faults)
    graph = nx.DiGraph()
    graph.add_nodes_from(nodes.values())
    _connect(graph, nodes, report.flow, set(faults))
    _light_up(graph, nodes[LOSS])
    graph.remove_nodes_from([node for node in nx.isolates(graph) if node.kind == "frozen"])
    cuts = [node for node in graph if node.kind == "cut"]
    return _crop(graph, cuts[:_FOCUSED_CUTS] or [nodes[_last_harmed(report)]], nodes[LOSS])


def _nodes(report: Report, faults: list[Flow]) -> dict[str, Node]:
    """The node that stands for each module, and for the loss."""
    owned = module_groups.by_module(report.parameters)
    groups = _groups(report, faults)
    group_of = {name: group for group in groups for name in group.modules}
    cut_inside = {
        group_of.get(f.source) for f in faults if group_of.get(f.source) is group_of.get(f.target)
    }
    nodes: dict[str, Node] = {}
    for group in groups:
        row = module_groups.Row(group.label, [p for m in group.modules for p in owned.get(m, [])])
        has_cut = group in cut_inside and len(group.modules) > 1
        nodes |= dict.fromkeys(group.modules, _module_node(row, group.modules, has_cut))
    return nodes | {LOSS: Node("loss", "loss")}


def _connect(graph: Graph, nodes: dict[str, Node], flows: list[Flow], faults: set[Flow]) -> None:
    for flow in flows:
        source, target = nodes[flow.source], nodes[flow.target]
        if flow.cut is not None and (source != target or flow.source == flow.target):
            kind = "cut" if flow in faults else "stop"
            caption = "gradient stops here" if kind == "cut" else "stop-gradient"
            cut = Node(kind, wording.place(flow.cut), caption, target=target)
            nx.add_path(graph, [source, cut, target], kind=kind)
        elif source != target:
            graph.add_edge(source, target, kind="dead")


def _last_harmed(report: Report) -> str:
    """The last module that a finding names, or else the loss."""
    named = {name for f in report.findings if f.fails for name in f.parameters}
    harmed = [p.module for p in report.parameters if p.name in named and p.state != "frozen"]
    return harmed[-1] if harmed else LOSS


def _groups(report: Report, cuts: list[Flow]) -> list[module_groups.Group]:
    """Fold the modules no further than keeps the two ends of each cut apart."""
    owned = module_groups.by_module(report.parameters)
    ends = [name for flow in report.flow for name in (flow.source, flow.target) if name != LOSS]
    kinds: dict[str, Hashable] = {
        name: any(p.state == "starved" for p in owned.get(name, [])) for name in [*owned, *ends]
    }
    groups = module_groups.fold(kinds, _PLAIN_NODES, _MIXED_NODES)
    one_of_each = {cut.cut: cut for cut in reversed(cuts)}.values()
    for cut in list(one_of_each)[-_FOCUSED_CUTS:]:
        if any({cut.source, cut.target} <= set(group.modules) for group in groups):
            kinds[cut.source] = cut  # a kind of its own
            groups = module_groups.fold(kinds, _PLAIN_NODES, _MIXED_NODES)
    return groups


def _light_up(graph: Graph, loss: Node) -> None:
    """Mark the edges that carry a gradient. It passes through frozen modules on its way."""
    for node in list(graph):
        if node.kind in ("updated", "reached") and not graph.out_degree(node):
            graph.add_edge(node, loss, kind="unseen")  # there is a path: a gradient came
    waiting = [node for node in graph if node.kind in ("updated", "reached", "mixed")]
    while waiting:
        for _, target, edge in graph.out_edges(waiting.pop(), data=True):
            if edge["kind"] == "dead" and target.kind != "starved":
                edge["kind"] = "live"
                waiting.append(target)


def _is_blamed(cut: Location, report: Report) -> bool:
    """Does a finding point at this cut? The others are deliberate, or were ruled out."""
    return any(
        _overlap(cut, finding.location) or any(cut == other.location for other in finding.related)
        for finding in report.findings
        if finding.fails
    )


def _overlap(a: Location, b: Location) -> bool:
    start = max((a.line, a.column), (b.line, b.column))
    end = min((a.end_line, a.end_column), (b.end_line, b.end_column))
    return a == b or (a.file == b.file and start < end)


def _module_node(row: module_groups.Row, modules: tuple[str, ...], has_cut: bool) -> Node:
    if not row.parameters:
        return Node("plain", row.label, "no parameters", modules)
    (state, _), *others = row.states
    caption = ", ".join(words for _, words in row.states)
    if not others:
        caption = f"{wording.count(len(row.parameters), 'parameter')}, {caption}"
    elif state == "starved":
        state = "mixed"
    return Node(state, row.label, caption + (", cut inside" if has_cut else ""), modules)


def _crop(graph: Graph, centre: list[Node], loss: Node) -> Graph:
    """Keep the nodes nearest to `centre`. The rest become one node above them and one below."""
    if len(graph) <= _SHOWN_NODES + 2:
        return graph
    distance = nx.multi_source_dijkstra_path_length(graph.to_undirected(as_view=True), set(centre))
    nearest = sorted(graph, key=lambda node: distance.get(node, len(graph)))
    kept = {loss, *nearest[: _SHOWN_NODES - 2]}
    downstream = {node for start in centre for node in nx.descendants(graph, start)}
    stand_ins = {node: node for node in kept}
    for below in (False, True):
        hidden = [node for node in graph if node not in kept and (node in downstream) == below]
        stand_ins |= dict.fromkeys(hidden, hidden[0] if len(hidden) == 1 else _more(hidden))
    return _merged(graph, stand_ins)


def _merged(graph: Graph, stand_ins: dict[Node, Node]) -> Graph:
    cropped = nx.DiGraph()
    cropped.add_nodes_from(stand_ins[node] for node in graph)
    for source, target, kind in graph.edges(data="kind"):
        if stand_ins[source] != stand_ins[target]:
            cropped.add_edge(stand_ins[source], stand_ins[target], kind=kind)
    return cropped


def _more(hidden: list[Node]) -> Node:
    modules = tuple(name for node in hidden for name in node.modules)
    starved = sum(len(node.modules) for node in hidden if node.kind == "starved")
    cuts = sum(node.kind == "cut" for node in hidden)
    notes = [f"{starved} without gradient"] * bool(starved) + [wording.count(cuts, "cut")] * bool(
        cuts
    )
    label = wording.count(len(modules), "more module") if modules else "more"
    return Node("more", label, ", ".join(notes), modules)
