"""Hooks that measure gradients where they pass from one recorded operation to the next."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from gradproof._torch import private, readings, stats
from gradproof.capture.forward.measurements import SMALL
from gradproof.trace import optable
from gradproof.trace.records import Backward, Edge, NonFinite, Trace, Value

_MOST_EDGES = 50_000
_FIRST_TRY = 8  # hooks on one edge that a loop repeats; if they all read zero, the rest get one
_INPUTS = ("self", "other", "target")  # as PyTorch names the saved arguments
_UNREMARKABLE = optable.FINITE_DERIVATIVE | {optable.UNSEEN}

# For one graph node: (position among its results, the value that this gradient is for).
Exits = list[tuple[int, Value]]


class _Reading(NamedTuple):
    """A gradient on its way from `value` to `source`. Small ones are kept, with their context."""

    value: Value
    source: Value
    result: torch.Tensor | None = None
    incoming: tuple[Any, ...] = ()
    saved: tuple[tuple[str, torch.Tensor], ...] = ()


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
        self._asked: Counter[Edge] = Counter()
        self._readings: list[_Reading] = []  # in the order of execution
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
        keeps = value.op not in _UNREMARKABLE and _is_small(result)
        if keeps:
            saved = private.saved_tensors(node) if value.op in optable.SINGULAR else ()
            context = tuple(g for g in incoming if _is_small(g)), tuple(saved)
            self._readings.append(_Reading(value, source, result, *context))
        else:
            self._readings.append(_Reading(value, source))
        is_known = keeps and self._trace.edges.get(value.edge(source))
        low, high = (None, None) if is_known else stats.extremes(result)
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

    def find_maker(self, backward: Backward, spoiled: int, since: int) -> NonFinite:
        """Say where the `spoiled` leaves' NaN was made. This waits for the device."""
        finite: set[Edge] = set()
        bad: list[tuple[_Reading, bool]] = []
        for reading, *pair in zip(self._readings, self.lows, self.highs, strict=True):
            if reading.result is not None:
                pair = readings.now(stats.extremes(reading.result))
            if pair[0] is None or stats.is_finite(pair):
                finite.add(reading.value.edge(reading.source))
            else:
                bad.append((reading, math.isnan(pair[0])))
        spreads = _leaves_open_to(backward, finite - {r.value.edge(r.source) for r, _ in bad})
        found = NonFinite(backward, spoiled, None, since)
        for reading, is_nan in bad:
            if spreads.get(reading.source, reading.source.leaves) & spoiled:
                found.maker, found.nan = reading.value, is_nan
                roots = [root.extremes for root in backward.roots if root.extremes]
                found.from_finite = all(map(stats.is_finite, roots))
                _look_closer(found, reading)
                break
        return found


def _is_small(tensor: Any) -> bool:
    is_plain = type(tensor) is torch.Tensor and tensor.layout is torch.strided
    return is_plain and not tensor.is_nested and tensor.numel() <= SMALL


def _look_closer(found: NonFinite, reading: _Reading) -> None:
    """Count the bad elements of a gradient that was kept, and find the inputs behind them."""
    result = reading.result
    if result is None:
        return
    bad = ~result.detach().isfinite()
    saved = {name: stats.where_not_finite(tensor, result) for name, tensor in reading.saved}
    inputs = [saved[name] for name in _INPUTS if saved.get(name)]
    inputs.sort(key=lambda numbers: math.isfinite(numbers[0]))
    if reading.value.op == "sqrt" and saved.get("result", (1,))[:1] == (0,):  # it saves no input
        inputs = [saved["result"]]
    found.count, found.size, found.operands = int(bad.sum()), bad.numel(), next(iter(inputs), ())
    found.from_finite = all(bool(gradient.isfinite().all()) for gradient in reading.incoming)
    found.masked = any(g.shape == bad.shape and not g[bad].any() for g in reading.incoming)


def _leaves_open_to(backward: Backward, finite: set[Edge]) -> dict[Value, int]:
    """For each value, the leaves that its NaN could reach without passing a finite reading."""
    reach: dict[Value, int] = {}
    for value in reversed(backward.values):
        own = value.leaves
        passed = 0
        for source in value.inputs:
            own &= ~source.leaves
            if value.edge(source) not in finite:
                passed |= reach.get(source, source.leaves)
        reach[value] = own | passed
    return reach
