"""Draw a small directed graph from top to bottom, in layers, with edges that avoid the boxes."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Hashable, Mapping
from dataclasses import dataclass
from statistics import fmean

import networkx as nx  # type: ignore[import-untyped,unused-ignore]
from rich.cells import cell_len

from gradproof.report.html.flow_graph import Graph, Node
from gradproof.report.wording import printable

_HEIGHT, _ROW_GAP, _COLUMN_GAP, _MARGIN = 42, 24, 14, 4
_LABEL_CHARACTER, _CAPTION_CHARACTER, _PADDING = 7.3, 6.1, 26  # pixels, on the generous side
_LONGEST_LABEL = 30
_LANE = 4.0  # the width kept free for an edge that passes a row
_SWEEPS = 4

Pixels = dict[Hashable, float]  # for each box and lane


@dataclass(frozen=True)
class Box:
    node: Node
    label: str
    x: float  # of the centre
    y: float  # of the top
    width: float
    height: float = _HEIGHT


@dataclass(frozen=True)
class Arrow:
    kind: str
    line: str  # SVG path data
    head: str


@dataclass(frozen=True)
class Drawing:
    width: float
    height: float
    boxes: list[Box]
    arrows: list[Arrow]


def draw(graph: Graph) -> Drawing:
    level = _levels(_acyclic(graph))
    routes = _routes(graph, level)
    grid = nx.DiGraph()
    grid.add_nodes_from(graph)
    for route in routes.values():
        nx.add_path(grid, route)
        level.update((item, row) for row, item in enumerate(route, level[route[0]]))

    width = {item: _width(item) if isinstance(item, Node) else _LANE for item in grid}
    x = _arrange(grid, level, width)
    y = {item: _MARGIN + level[item] * (_HEIGHT + _ROW_GAP) for item in grid}
    arrows = [
        _arrow(graph.edges[edge]["kind"], _points(route, route[0] != edge[0], x, y, width))
        for edge, route in routes.items()
    ]
    return Drawing(
        width=round(max(x[item] + width[item] / 2 for item in grid) + _MARGIN),
        height=max(y.values()) + _HEIGHT + _MARGIN,
        boxes=[Box(node, _label(node), round(x[node], 1), y[node], width[node]) for node in graph],
        arrows=sorted(arrows, key=lambda arrow: arrow.kind == "cut"),
    )


def _routes(graph: Graph, level: dict[Hashable, int]) -> dict[tuple[Node, Node], list[Hashable]]:
    """Each edge from top to bottom. In each row that it skips, it has a lane beside the boxes."""
    routes: dict[tuple[Node, Node], list[Hashable]] = {}
    for edge in graph.edges:
        top, bottom = sorted(edge, key=level.__getitem__)
        routes[edge] = [top, *((edge, row) for row in range(level[top] + 1, level[bottom])), bottom]
    return routes


def _points(
    route: list[Hashable], upward: bool, x: Pixels, y: Mapping[Hashable, int], width: Pixels
) -> list[tuple[float, float]]:
    """Where an edge leaves and meets each item on its route, from its source to its target."""

    def port(item: Hashable, towards: Hashable) -> float:
        """Edges meet a box on the side that they come from. Those that go back keep right."""
        reach = max(width[item] / 2 - 22, 0)
        return x[item] + max(-reach, min(reach, (x[towards] - x[item]) / 2 + 18 * upward))

    points: list[tuple[float, float]] = []
    for above, below in itertools.pairwise(route):
        points += [(port(above, below), y[above] + _HEIGHT), (port(below, above), y[below])]
    return points[::-1] if upward else points


def _acyclic(graph: Graph) -> Graph:
    """The graph with the edges that close a loop turned round."""
    acyclic = nx.DiGraph()
    acyclic.add_nodes_from(graph)
    for source, target in sorted(graph.edges, key=lambda edge: edge[0].kind == "loss"):
        closes_loop = nx.has_path(acyclic, target, source)
        acyclic.add_edge(*((target, source) if closes_loop else (source, target)))
    return acyclic


def _levels(acyclic: Graph) -> dict[Hashable, int]:
    """The row of each node, counted from the top. No row is empty."""
    level, depth = _linked_levels(acyclic)
    # Modules with no edge stack up beside the others, and do not all crowd one row.
    loose = [node for node in acyclic if node not in level]
    depth = max(depth - 1, (len(loose) + 1) // 2, 1)
    level.update((node, index % depth) for index, node in enumerate(loose))
    loss = next(node for node in acyclic if node.kind == "loss")
    if not acyclic.out_degree(loss):
        del level[loss]
        level[loss] = max(level.values(), default=-1) + 1
    used = sorted(set(level.values()))
    return {node: used.index(row) for node, row in level.items()}


def _linked_levels(acyclic: Graph) -> tuple[dict[Hashable, int], int]:
    """Each node that has an edge sits just above the first one that it feeds. Also the depth."""
    linked = acyclic.subgraph(node for node in acyclic if acyclic.degree(node))
    layers = list(nx.topological_generations(linked.reverse()))[::-1]
    level: dict[Hashable, int] = {node: row for row, layer in enumerate(layers) for node in layer}
    for node in nx.topological_sort(linked):
        if not linked.out_degree(node) and node.kind != "loss":  # a dead end
            level[node] = max(level[source] for source in linked.predecessors(node)) + 1
    return level, len(layers)


def _arrange(grid: Graph, level: dict[Hashable, int], width: Pixels) -> Pixels:
    """Move every item towards its neighbours, in sweeps up and down, without overlaps."""
    rows: list[list[Hashable]] = [[] for _ in range(max(level.values()) + 1)]
    for item in grid:
        rows[level[item]].append(item)
    x = dict.fromkeys(width, 0.0)
    for sweep in range(_SWEEPS):
        neighbours, order = (grid.pred, rows) if sweep % 2 else (grid.succ, rows[::-1])
        for row in order:
            wish = {item: _wish(item, neighbours[item], x) for item in filter(grid.degree, row)}
            x |= _spread(wish, width)
    for row in rows:
        _put_loose_last(grid, row, x, width)
    left = min(x[item] - width[item] / 2 for item in x)
    return {item: position - left + _MARGIN for item, position in x.items()}


def _wish(item: Hashable, neighbours: Collection[Hashable], x: Pixels) -> float:
    """The middle of an item's neighbours. A box lines up with boxes rather than with lanes."""
    boxes = [other for other in neighbours if isinstance(other, Node) and isinstance(item, Node)]
    return fmean(x[other] for other in boxes or neighbours or [item])


def _put_loose_last(grid: Graph, row: list[Hashable], x: Pixels, width: Pixels) -> None:
    """Set the items that have no edge to the right of the row's others."""
    edge = max((x[item] + width[item] / 2 for item in row if grid.degree(item)), default=0.0)
    for item in itertools.filterfalse(grid.degree, row):
        x[item] = edge + 2 * _COLUMN_GAP + width[item] / 2
        edge = x[item] + width[item] / 2


def _spread(wish: Pixels, width: Pixels) -> Pixels:
    """Set items side by side, as near as they can be to where they wish. Lanes give way."""
    placed: Pixels = {}
    edge = float("-inf")
    for item in sorted(wish, key=lambda item: round(wish[item])):
        placed[item] = max(wish[item], edge + _COLUMN_GAP + width[item] / 2)
        edge = placed[item] + width[item] / 2
    anchors: list[Hashable] = [item for item in wish if isinstance(item, Node)]
    drift = fmean([placed[item] - wish[item] for item in anchors or wish] or [0])
    return {item: position - drift for item, position in placed.items()}


def _label(node: Node) -> str:
    label = printable(node.label)
    return label if len(label) <= _LONGEST_LABEL else "…" + label[1 - _LONGEST_LABEL :]


def _width(node: Node) -> float:
    text = max(cell_len(_label(node)) * _LABEL_CHARACTER, len(node.caption) * _CAPTION_CHARACTER)
    return round(max(text, 60) + _PADDING)


def _arrow(kind: str, points: list[tuple[float, float]]) -> Arrow:
    tip_x, tip_y = points[-1]
    base_y = tip_y - (7 if tip_y > points[0][1] else -7)
    line = f"M{points[0][0]:.1f} {points[0][1]}"
    for (x0, y0), (x1, y1) in itertools.pairwise([*points[:-1], (tip_x, base_y)]):
        middle = (y0 + y1) / 2
        line += f"C{x0:.1f} {middle} {x1:.1f} {middle} {x1:.1f} {y1}"
    return Arrow(kind, line, f"M{tip_x - 4:.1f} {base_y}h8L{tip_x:.1f} {tip_y}z")
