"""Hooks that measure gradients where they pass from one recorded operation to the next."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Callable
from typing import Any

from gradproof._torch import private, stats
from gradproof.capture.backward import nan_sources
from gradproof.trace import optable
from gradproof.trace.records import Backward, Edge, NonFinite, Trace, Value

_MOST_EDGES = 50_000
_FIRST_TRY = 8  # hooks on one edge that a loop repeats; if they all read zero, the rest get one
_UNREMARKABLE = optable.FINITE_DERIVATIVE | {optable.UNSEEN}

# For one graph node: (position among its results, the value that this gradient is for).
Exits = list[tuple[int, Value]]


class NodeHooks:
    """Hooks on graph nodes, whose failures are kept from the user's backward."""

    def __init__(self) -> None:
        self._handles: list[Any] = []
        self._failure: Exception | None = None

    @property
    def is_idle(self) -> bool:
        return not self._handles

    def add(self, register: Callable[..., Any], action: Callable[..., object]) -> None:
        def hook(*gradients: Any) -> None:
            try:
                with private.unwatched():
                    action(*gradients)
            except Exception as error:
                self._failure = error

        self._handles.append(register(hook))

    def remove(self) -> None:
        while self._handles:
            self._handles.pop().remove()

    def raise_failure(self) -> None:
        if self._failure is not None:
            raise self._failure


class EdgeHooks:
    """The measurements of one backward pass."""

    def __init__(self, trace: Trace, hooks: NodeHooks, doubted: set[Edge]) -> None:
        self._trace = trace
        self._hooks = hooks
        self._doubted = doubted  # the edges whose first few hooks have all read zero
        self._lock = threading.Lock()
        self._asked: Counter[Edge] = Counter()
        self._readings: list[nan_sources.Reading] = []  # in the order of execution
        self.lows: list[Any] = []  # one for each reading; None if it was only kept
        self.highs: list[Any] = []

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
        kept = nan_sources.context(node, value.op, result, incoming) if keeps else ()
        is_known = keeps and self._trace.edges.get(value.edge(source))
        low, high = (None, None) if is_known else stats.extremes(result)
        with self._lock:  # each device has a backward thread of its own
            self._readings.append(nan_sources.Reading(value, source, *kept))
            self.lows.append(low)
            self.highs.append(high)

    def settle(self, lows: list[Any], highs: list[Any]) -> None:
        """Enter in the trace which edges have let something through."""
        self.lows, self.highs, edges = lows, highs, self._trace.edges
        for reading, low, high in zip(self._readings, lows, highs, strict=True):
            edge = reading.value.edge(reading.source)
            if low is None or edges.get(edge):
                continue
            if low == high == 0 and self._asked[edge] > _FIRST_TRY:
                self._doubted.add(edge)
            else:
                edges[edge] = not low == high == 0

    def find_nan_source(self, backward: Backward, spoiled: int, since: int) -> NonFinite:
        """Say where the `spoiled` leaves' NaN was made. This waits for the device."""
        return nan_sources.find(backward, self._readings, self.lows, self.highs, spoiled, since)
