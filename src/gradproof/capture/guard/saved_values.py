"""Finds where an unrecorded forward pass stopped being finite, from what its graph has saved."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from gradproof._torch import private, readings, stats
from gradproof._torch.graph import grad_fn
from gradproof.capture.guard.labels import Label, Reconstruction
from gradproof.capture.guard.shapes import CONSTANT, Graph, op_of
from gradproof.trace import optable
from gradproof.trace.records import Value

_RESULT, _DATA, _HINT = range(3)  # a hint counts only if it is not finite
# These save no result. Each formula, given one saved input, is finite wherever the result is.
_FORMULAS: dict[tuple[str, str], Callable[[torch.Tensor], torch.Tensor]] = {
    ("div", "other"): torch.reciprocal,
    ("nll_loss", "total_weight"): torch.reciprocal,
    ("nll_loss2_d", "total_weight"): torch.reciprocal,
    **{
        (op, "self"): getattr(torch, op)
        for op in ("log", "log2", "log10", "log1p", "logit", "acos", "asin", "atanh", "acosh")
    },
}


class Sighting(NamedTuple):
    """The extremes of a tensor that a node computed, or took as data."""

    number: int
    role: int
    low: Any
    high: Any


def look(graph: Graph, numbers: list[int], largest: float = math.inf) -> list[Sighting]:
    """Measure what these nodes have saved, up to `largest` elements each, on its device."""
    return [
        Sighting(owner, role, *stats.extremes(tensor))
        for number in numbers
        for owner, role, tensor in _saved_by(graph, number, largest)
    ]


def _saved_by(graph: Graph, number: int, largest: float) -> Iterator[tuple[int, int, torch.Tensor]]:
    node, op = graph.nodes[number], op_of(graph.shape.kinds[number])
    sources = [source for source, _ in node.next_functions]
    if private.averages_nothing(node):
        yield number, _HINT, torch.full((), math.nan, device="cpu")
    for name, saved in private.saved_tensors(node):
        if (values := stats.plain(saved)) is None or values.numel() > largest:
            continue
        if (source := grad_fn(saved)) is not None and source in sources:
            yield graph.shape.inputs[number][sources.index(source)], _RESULT, values
        elif name in ("result", "output"):
            yield number, _RESULT, values
        elif not saved.requires_grad and not name.startswith("result"):
            yield number, _HINT if private.custom_function(node) else _DATA, values
        if (op, name) in _FORMULAS and private.takes_mean(node):
            yield number, _HINT, _FORMULAS[op, name](values)
        elif op == "pow" and name == "self" and (exponent := private.exponent(node)) is not None:
            yield number, _HINT, values**exponent


def enter(
    graph: Reconstruction, graph_inputs: tuple[tuple[int, ...], ...], seen: list[Sighting]
) -> None:
    """Give the values their extremes, and the data that was bad. This waits for the device."""
    spoiled_data: dict[int, tuple[float, float]] = {}
    ends = readings.now([end for each in seen for end in (each.low, each.high)])
    for sighting, low, high in zip(seen, ends[::2], ends[1::2], strict=True):
        if low is not None and sighting.role != _DATA:
            _measure(graph.values[sighting.number], (low, high), sighting.role)
        elif low is not None and not math.isfinite(high):  # `-inf` alone is a mask
            spoiled_data[sighting.number] = low, high
    for number, (value, label) in enumerate(zip(graph.values, graph.labels, strict=True)):
        if number in spoiled_data or _adds_bad_data(value, label, graph_inputs[number]):
            value.inputs += (_data(value, label, spoiled_data.get(number) or value.extremes),)


def _measure(value: Value, extremes: tuple[float, float], role: int) -> None:
    if not _is_bad(value) and (role == _RESULT or not stats.is_finite(extremes)):
        value.extremes = extremes


def is_suspect(value: Value) -> bool:
    return _is_bad(value) or any(not source.in_graph for source in value.inputs)


def _is_bad(value: Value) -> bool:
    return value.extremes is not None and not stats.is_finite(value.extremes)


def _adds_bad_data(value: Value, label: Label | None, inputs: tuple[int, ...]) -> bool:
    """A sum saves nothing, so its constant can only be suspected."""
    is_derived = label is not None and label.data_from is not None
    return is_derived and value.op in optable.SUMS and CONSTANT in inputs and _is_bad(value)


def _data(taker: Value, label: Label | None, extremes: tuple[float, float] | None) -> Value:
    data = Value(taker.serial - 1, optable.DATA, taker.site, scalar=False)
    data.extremes = extremes
    if label is not None and label.data_from is not None:
        source = Value(data.serial, label.data_from[1], label.data_from[0], scalar=False)
        source.extremes = extremes
        data.risky_sources = (source,)
    return data
