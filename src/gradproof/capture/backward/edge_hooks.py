"""Hooks that measure gradients where they pass from one recorded operation to the next."""

from __future__ import annotations

from collections import Counter
from typing import Any

from gradproof._torch.graph import NodeHooks
from gradproof.capture.backward import nan_sources
from gradproof.trace import optable
from gradproof.trace.records import Edge, Trace, Value

_MOST_EDGES = 50_000
_FIRST_TRY = 8  # hooks on one edge that a loop repeats; if they all read zero, the rest get one
_UNREMARKABLE = optable.FINITE_DERIVATIVE | {optable.UNSEEN}

# For one graph node: (position among its results, the value that this gradient is for).
Exits = list[tuple[int, Value]]


class EdgeHooks:
    """The measurements of one backward pass."""

    def __init__(self, trace: Trace, hooks: NodeHooks, doubted: set[Edge]) -> None:
        self._trace = trace
        self._hooks = hooks
        self._doubted = doubted  # the edges whose first few hooks have all read zero
        self._asked: Counter[Edge] = Counter()
        self.readings = nan_sources.Readings[Value]()

    def wants(self, value: Value, source: Value) -> bool:
        """A smooth operation needs watching only until it has once let a gradient through."""
        if source.leaf and value.op in optable.LAYERS:
            return False
        if value.op not in _UNREMARKABLE:
            return True
        edge, edges = value.edge(source), self._trace.edges
        if edges.get(edge) or len(edges) >= _MOST_EDGES:
            return False
        if edge in self._doubted or value.op in optable.PIECEWISE_CONSTANT:
            return True
        self._asked[edge] += 1
        return self._asked[edge] <= _FIRST_TRY

    def attach(self, node: Any, value: Value, exits: Exits) -> None:
        def measure(results: tuple[Any, ...], incoming: tuple[Any, ...]) -> None:
            for position, source in exits:
                if results[position] is not None:
                    self._measure(node, value, source, results[position], incoming)

        self._hooks.add(node.register_hook, measure)

    def _measure(self, node: Any, value: Value, source: Value, result: Any, incoming: Any) -> None:
        keeps = value.op not in _UNREMARKABLE and nan_sources.is_small(result)
        kept = nan_sources.keep(node, value.op, result, incoming) if keeps else None
        is_known = keeps and self._trace.edges.get(value.edge(source))
        self.readings.add(value, source, kept, None if is_known else result)

    def settle(self, lows: list[Any], highs: list[Any]) -> None:
        """Enter in the trace which edges have let something through."""
        self.readings.lows, self.readings.highs, edges = lows, highs, self._trace.edges
        for (value, source, _), low, high in zip(self.readings.edges, lows, highs, strict=True):
            edge = value.edge(source)
            if low is None or edges.get(edge):
                continue
            if low == high == 0 and self._asked[edge] > _FIRST_TRY:
                self._doubted.add(edge)
            else:
                edges[edge] = not low == high == 0
