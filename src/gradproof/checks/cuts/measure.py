"""Looks at the graph just behind a stop-gradient, which the trace does not keep."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from functools import partial
from typing import Any

from gradproof._torch import stats
from gradproof._torch.graph import grad_fn, nodes_behind
from gradproof._torch.operations import tensors_in
from gradproof.analysis.cut_uses import has_weights
from gradproof.capture.check import BackwardCall, Check, Operation
from gradproof.capture.hooks.context import Context
from gradproof.checks.cuts.records import CutSources, Piece
from gradproof.source.sites import Instruction, Site
from gradproof.trace import optable
from gradproof.trace.records import Value
from gradproof.trace.training import Leaf

_SPLITS = frozenset({"split", "chunk", "unbind"})
_NOISE = frozenset({"randn", "randn_like", "normal"})
_MOST_NODES = 64  # between a cut and the layers behind it
_MOST_LOOKS = 4  # at one line


class BehindCuts(Check):
    subject = "what a detach hides from the loss"
    rules = ("graph-cut",)
    operations = ("detach", "data")

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._sources = self.trace.run_records[CutSources]
        self._looks: Counter[Instruction] = Counter()
        self._weights: dict[Site, tuple[Leaf, bool]] = {}  # by split; and: are its units columns?

    def operation(self, call: Operation) -> None:
        for tensor in tensors_in(call.args[:1]):
            value, node = self.value_of(tensor), grad_fn(tensor)
            if value is None or node is None or value.scalar:
                continue
            line = self.context.recorder.sites.at(call.frame).instruction
            self._looks[line] += 1
            if self._looks[line] > _MOST_LOOKS:
                continue
            if _is_draw(value):
                self._sources.draws.add(line)
            if pieces := set(self._pieces_behind(node, tensor.output_nr)):
                self._sources.pieces.setdefault(line, set()).update(pieces)

    def _pieces_behind(self, start: Any, place: int) -> Iterator[Piece]:
        edges = [(start, place)]
        for node, place in edges:
            value = self._stamp(node)
            if value is not None and value.op in _SPLITS and (found := _weight_behind(value)):
                self._weights[value.site] = found
                yield value.site, place
            elif not (value and has_weights(value)) and len(edges) < _MOST_NODES:
                edges += [each for each in node.next_functions if each[0] and each not in edges]

    def _unreached(self) -> set[Site]:
        pieces = (piece for each in self._sources.pieces.values() for piece in each)
        return {piece[0] for piece in pieces if piece not in self._sources.reached}

    def before_backward(self, call: BackwardCall) -> None:
        if call.backward is not None and self._unreached():
            edges = [(grad_fn(tensor), tensor.output_nr) for tensor in call.outputs]
            edges += [edge for node in nodes_behind(call.outputs) for edge in node.next_functions]
            for node, place in edges:
                if (value := self._stamp(node)) is not None and value.op in _SPLITS:
                    self._sources.reached.add((value.site, place))

    def after_backward(self, call: BackwardCall) -> None:
        """The rows of a batch share their weights, so only the gradient tells what was split."""
        for site in self._unreached() if call.backward is not None else ():
            weight, has_columns = self._weights[site]
            (gradient,) = self.context.recorder.gradients.grads([weight])
            values = None if gradient is None else stats.plain(gradient)
            if values is not None and values.dim() > 1:
                units = values.T if has_columns else values.flatten(1)
                self.later(partial(self._note, site), [1 - units.any(1).float().mean()])

    def _note(self, site: Site, shares: list[float]) -> None:
        self._sources.idle_units[site] = min(self._sources.idle_units.get(site, 1.0), *shares)

    def _stamp(self, node: Any) -> Value | None:
        stamp: Value | None = node and node.metadata.get(self.context.recorder.registry.stamp)
        return stamp


def _weight_behind(split: Value) -> tuple[Leaf, bool] | None:
    layer = split.inputs[0]
    while layer.op in optable.RESHAPES and layer.inputs:
        layer = layer.inputs[0]
    weights = [each.leaf for each in layer.inputs[1:] if each.leaf and len(each.leaf.shape) > 1]
    is_layer = layer.op in ("linear", "addmm", "conv1d", "conv2d", "conv3d")
    return (weights[0], layer.op == "addmm") if is_layer and weights else None


def _is_draw(value: Value) -> bool:
    """Is it a reparameterised sample, with a learnt mean and a learnt scale?"""
    if value.op != "add" or not all(source.in_graph for source in value.inputs):
        return False
    products = (source for source in value.inputs if source.op == "mul")
    return any(factor.op in _NOISE for product in products for factor in product.inputs)


CHECKS = [BehindCuts]
