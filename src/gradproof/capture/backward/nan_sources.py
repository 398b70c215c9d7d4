"""Finds the operation whose backward made a NaN, among the gradients that were measured or kept."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch

from gradproof._torch import private, readings, stats
from gradproof.capture.forward.measurements import SMALL
from gradproof.trace import optable
from gradproof.trace.records import Backward, Edge, NonFinite, Value

_INPUTS = ("self", "other", "target")  # as PyTorch names the saved arguments


class Reading(NamedTuple):
    """A gradient on its way from `value` to `source`. Small ones are kept, with their context."""

    value: Value
    source: Value
    result: torch.Tensor | None = None
    incoming: tuple[Any, ...] = ()
    saved: tuple[tuple[str, torch.Tensor], ...] = ()


def context(node: Any, op: str, result: torch.Tensor, incoming: Any) -> tuple[Any, ...]:
    """The rest of the `Reading` of a small gradient."""
    saved = private.saved_tensors(node) if op in optable.SINGULAR else ()
    small = tuple(pair for pair in saved if pair[1].numel() <= SMALL)
    return result, tuple(filter(is_small, incoming)), small


def find(
    backward: Backward,
    edges: list[Reading],
    lows: list[Any],
    highs: list[Any],
    spoiled: int,
    since: int,
) -> NonFinite:
    """Say where the `spoiled` leaves' NaN was made. This waits for the device."""
    finite: set[Edge] = set()
    bad: list[tuple[Reading, bool]] = []
    for reading, *pair in zip(edges, lows, highs, strict=True):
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
            found.nan_source, found.nan = reading.value, is_nan
            roots = [root.extremes for root in backward.roots if root.extremes]
            found.from_finite = all(map(stats.is_finite, roots))
            _look_closer(found, reading)
            break
    return found


def is_small(tensor: Any) -> bool:
    is_plain = type(tensor) is torch.Tensor and tensor.layout is torch.strided
    return is_plain and not tensor.is_nested and tensor.numel() <= SMALL


def _look_closer(found: NonFinite, reading: Reading) -> None:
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
