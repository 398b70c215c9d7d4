"""What is kept of an unrecorded backward pass, to place a NaN should one turn up."""

from __future__ import annotations

import threading
from functools import partial
from typing import Any

from gradproof._torch import private, readings, stats
from gradproof.capture.backward import nan_sources
from gradproof.capture.backward.edge_hooks import NodeHooks
from gradproof.capture.backward.passes import is_scaled
from gradproof.capture.guard import saved_values
from gradproof.capture.guard.labels import Labels, Retold
from gradproof.capture.guard.saved_values import Sighting
from gradproof.capture.guard.shapes import CONSTANT, Graph, op_of
from gradproof.trace import optable
from gradproof.trace.records import NonFinite

_APPENDING = threading.Lock()
_LARGEST = 1 << 26  # elements; to look at more, such as a language model's logits, costs too much


class Evidence:
    """What one pass has left: it holds small gradients and numbers, and no part of the graph."""

    def __init__(self, graph: Graph, roots: int, step: int) -> None:
        self.shape, self.step, self._roots = graph.shape, step, roots
        self.accumulates = True
        self.is_harmless = False  # its gradients were seen to be finite, although its loss is not
        self.losses: list[float | None] = []
        self._seen: list[Sighting] = []
        # For each gradient that left a risky node: that node, the next, and `Reading`'s remainder.
        self._edges: list[tuple[int, int, tuple[Any, ...]]] = []
        self._lows: list[Any] = []
        self._highs: list[Any] = []

    @property
    def is_lost(self) -> bool:
        return stats.is_lost(self.losses, self.accumulates)

    def search(self, graph: Graph) -> None:
        """The loss is not finite, and the graph is still whole."""
        self._seen = saved_values.look(graph, list(graph.nodes))

    def take_precautions(self, graph: Graph) -> None:
        """The loss will be known only when the graph is gone, so look where NaNs usually begin."""
        numbers = sorted({*graph.shape.risky, *graph.shape.entrances} & graph.nodes.keys())
        self._seen = saved_values.look(graph, numbers, _LARGEST)

    def attach(self, graph: Graph, hooks: NodeHooks) -> None:
        for number in self.shape.risky:
            node = graph.nodes[number]
            if not private.is_compiled(node):
                hooks.add(node.register_hook, partial(self._passed, number, node))

    def _passed(self, number: int, node: Any, results: Any, incoming: Any) -> None:
        op = op_of(self.shape.kinds[number])
        for source, result in zip(self.shape.inputs[number], results, strict=False):
            if result is None or source == CONSTANT:
                continue
            if nan_sources.is_small(result):
                self._add(
                    number, source, nan_sources.context(node, op, result, incoming), None, None
                )
            elif op not in optable.FINITE_DERIVATIVE or result.numel() <= _LARGEST:
                self._add(number, source, (), *stats.extremes(result))

    def _add(self, number: int, source: int, kept: tuple[Any, ...], low: Any, high: Any) -> None:
        with _APPENDING:  # each device has a backward thread of its own
            self._edges.append((number, source, kept))
            self._lows.append(low)
            self._highs.append(high)

    def locate(self, labels: Labels, spoiled: int) -> NonFinite:
        """Say what made the NaN of these leaves, if it was this pass. This waits for the device."""
        backward, values, _ = self._reconstruct(labels)
        edges = [
            nan_sources.Reading(values[n], values[source], *kept) for n, source, kept in self._edges
        ]
        lows, highs = readings.now(self._lows), readings.now(self._highs)
        found = nan_sources.find(backward, edges, lows, highs, spoiled or backward.reached, since=0)
        found.leaves = spoiled or (
            backward.reached if found.nan_source and not self.is_harmless else 0
        )
        found.step, found.last_at, found.is_reconstructed = self.step, backward.serial, True
        labels.unlocated = [
            (value, keys)
            for value, keys in labels.unlocated
            if value is found.nan_source or saved_values.is_suspect(value)
        ]
        return found

    def _reconstruct(self, labels: Labels) -> Retold:
        retold = labels.reconstruct(self.shape, self._roots)
        backward = retold.backward
        backward.step, backward.accumulates = self.step, self.accumulates
        backward.scaled = is_scaled(backward.values)
        for root, loss in zip(backward.roots, self.losses, strict=False):
            root.extremes = None if loss is None else (loss, loss)
        saved_values.enter(retold, self.shape.inputs, self._seen)
        return retold
