"""What is kept of an unrecorded backward pass, to place a NaN should one turn up."""

from __future__ import annotations

from functools import partial
from typing import Any

from gradproof._torch import private, stats
from gradproof._torch.graph import NodeHooks
from gradproof.capture.backward import nan_sources
from gradproof.capture.backward.recorded_graph import is_scaled
from gradproof.capture.guard import saved_values
from gradproof.capture.guard.labels import Labels, Reconstruction
from gradproof.capture.guard.saved_values import Sighting
from gradproof.capture.guard.shapes import CONSTANT, Graph, op_of
from gradproof.trace import optable
from gradproof.trace.records import NonFinite

_LARGEST = 1 << 26  # elements; to look at more, such as a language model's logits, costs too much


class Evidence:
    """What one pass has left: it holds small gradients and numbers, and no part of the graph."""

    def __init__(self, graph: Graph, losses: list[Any], accumulates: bool, step: int) -> None:
        self.shape, self.accumulates, self.step = graph.shape, accumulates, step
        self.losses = losses  # tensors, until their numbers have arrived
        self.was_searched = False
        self.is_harmless = False  # its gradients were seen to be finite, although its loss is not
        self._seen: list[Sighting] = []
        self._readings = nan_sources.Readings[int]()

    @property
    def is_lost(self) -> bool:
        return stats.is_lost(self.losses, self.accumulates)

    def search(self, graph: Graph) -> None:
        """The loss is not finite, and the graph is still whole."""
        self._seen, self.was_searched = saved_values.look(graph, list(graph.nodes)), True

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
                kept = nan_sources.keep(node, op, result, incoming)
                self._readings.add(number, source, kept, None)
            elif op not in optable.FINITE_DERIVATIVE or result.numel() <= _LARGEST:
                self._readings.add(number, source, None, result)

    def locate(self, labels: Labels, spoiled: int) -> NonFinite:
        """Say what made the NaN of these leaves, if it was this pass. This waits for the device."""
        backward, values, _ = self._reconstruct(labels)
        found = self._readings.find(backward, spoiled or backward.reached, 0, values.__getitem__)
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

    def _reconstruct(self, labels: Labels) -> Reconstruction:
        graph = labels.reconstruct(self.shape)
        backward = graph.backward
        backward.step, backward.accumulates = self.step, self.accumulates
        backward.scaled = is_scaled(backward.values)
        for root, loss in zip(backward.roots, self.losses, strict=False):
            root.extremes = None if loss is None else (loss, loss)
        saved_values.enter(graph, self.shape.inputs, self._seen)
        return graph
