"""Finds the operation whose backward made a NaN, among the gradients that were measured or kept."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable
from typing import Any, Generic, NamedTuple, TypeVar

import torch

from gradproof._torch import private, readings, stats
from gradproof.capture.forward.measurements import SMALL
from gradproof.trace import optable
from gradproof.trace.records import Backward, Edge, NonFinite, Value

_INPUTS = ("self", "other", "target")  # as PyTorch names the saved arguments


Node = TypeVar("Node")  # a recorded value, or a node's number in a graph that was not recorded


class Kept(NamedTuple):
    """A small gradient, with what went into it."""

    result: torch.Tensor
    incoming: tuple[torch.Tensor, ...]
    saved: tuple[tuple[str, torch.Tensor], ...]


def keep(node: Any, op: str, result: torch.Tensor, incoming: Any) -> Kept:
    saved = private.saved_tensors(node) if op in optable.SINGULAR else ()
    small = tuple(pair for pair in saved if pair[1].numel() <= SMALL)
    return Kept(result, tuple(filter(is_small, incoming)), small)


class Readings(Generic[Node]):
    """One pass's gradients on their way from a node to its input, in the order of execution."""

    def __init__(self) -> None:
        self.edges: list[tuple[Node, Node, Kept | None]] = []
        self.lows: list[Any] = []  # one for each edge; None if its gradient was only kept
        self.highs: list[Any] = []
        self._lock = threading.Lock()  # each device has a backward thread of its own

    def add(self, node: Node, source: Node, kept: Kept | None, measure: Any) -> None:
        low, high = (None, None) if measure is None else stats.extremes(measure)
        with self._lock:
            self.edges.append((node, source, kept))
            self.lows.append(low)
            self.highs.append(high)

    def find(
        self, backward: Backward, spoiled: int, since: int, value_of: Callable[[Node], Value]
    ) -> NonFinite:
        """Say where the `spoiled` leaves' NaN was made. This waits for the device."""
        finite: set[Edge] = set()
        bad: list[tuple[Value, Value, Kept | None, bool]] = []
        lows, highs = readings.now(self.lows), readings.now(self.highs)
        for (node, behind, kept), *pair in zip(self.edges, lows, highs, strict=True):
            value, source = value_of(node), value_of(behind)
            pair = pair if kept is None else readings.now(stats.extremes(kept.result))
            if pair[0] is None or stats.is_finite(pair):
                finite.add(value.edge(source))
            else:
                bad.append((value, source, kept, math.isnan(pair[0])))
        spreads = _leaves_open_to(backward, finite - {each[0].edge(each[1]) for each in bad})
        found = NonFinite(backward, spoiled, None, since)
        for value, source, kept, is_nan in bad:
            if spreads.get(source, source.leaves) & spoiled:
                found.nan_source, found.nan = value, is_nan
                roots = [root.extremes for root in backward.roots if root.extremes]
                found.from_finite = all(map(stats.is_finite, roots))
                if kept is not None:
                    _look_closer(found, value.op, kept)
                break
        return found


def is_small(tensor: Any) -> bool:
    is_plain = type(tensor) is torch.Tensor and tensor.layout is torch.strided
    return is_plain and not tensor.is_nested and tensor.numel() <= SMALL


def _look_closer(found: NonFinite, op: str, kept: Kept) -> None:
    """Count the bad elements of a gradient that was kept, and find the inputs behind them."""
    result = kept.result
    bad = ~result.detach().isfinite()
    saved = {name: stats.where_not_finite(tensor, result) for name, tensor in kept.saved}
    inputs = [saved[name] for name in _INPUTS if saved.get(name)]
    inputs.sort(key=lambda numbers: math.isfinite(numbers[0]))
    if op == "sqrt" and saved.get("result", (1,))[:1] == (0,):  # it saves no input
        inputs = [saved["result"]]
    found.count, found.size, found.operands = int(bad.sum()), bad.numel(), next(iter(inputs), ())
    found.from_finite = all(bool(gradient.isfinite().all()) for gradient in kept.incoming)
    found.masked = any(g.shape == bad.shape and not g[bad].any() for g in kept.incoming)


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
