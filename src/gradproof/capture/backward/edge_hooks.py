"""Hooks that measure gradients where they pass from one recorded operation to the next."""

from __future__ import annotations

import math
from typing import Any

import torch

from gradproof._torch import private, stats
from gradproof.trace import optable
from gradproof.trace.records import Backward, Edge, NonFinite, Trace, Value

_MOST_EDGES = 50_000
_INPUTS = ("self", "other", "target")  # as PyTorch names the saved arguments

# For one graph node: (position among its results, the value that this gradient is for).
Exits = list[tuple[int, Value]]


class EdgeHooks:
    """The measurements of one backward pass."""

    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._handles: list[Any] = []
        self._readings: list[tuple[Value, Value, Any]] = []  # in the order of execution
        self._failure: Exception | None = None
        self._close_ups: dict[Value, dict[str, Any]] = {}

    @property
    def is_idle(self) -> bool:
        return not self._handles

    def wants(self, value: Value, source: Value) -> bool:
        """A smooth operation needs watching only until it has once let a gradient through."""
        if source.leaf and value.op in optable.LAYERS:
            return False
        is_safe = value.op in optable.FINITE_DERIVATIVE and not (
            value.has_non_finite_input or value.not_finite
        )
        if is_safe or value.op == optable.UNSEEN:
            edges = self._trace.edges
            return not edges.get(value.edge(source)) and len(edges) < _MOST_EDGES
        return True

    def attach(self, node: Any, value: Value, exits: Exits) -> None:
        def hook(results: tuple[Any, ...], incoming: tuple[Any, ...]) -> None:
            try:
                with private.unwatched():
                    for position, source in exits:
                        self._measure(node, value, source, results[position], incoming)
            except Exception as error:  # raised here, it would end the user's backward
                self._failure = error

        self._handles.append(node.register_hook(hook))

    def _measure(self, node: Any, value: Value, source: Value, result: Any, incoming: Any) -> None:
        if result is not None and (pair := stats.extremes(result)) is not None:
            self._readings.append((value, source, pair))
            if stats.reads_are_free(result) and not stats.is_finite(pair):
                self._look_closer(node, value, result, incoming)

    def _look_closer(
        self, node: Any, value: Value, result: torch.Tensor, incoming: tuple[Any, ...]
    ) -> None:
        """Describe a bad gradient now, while the node still has its saved inputs."""
        if len(self._close_ups) > 8 or value in self._close_ups or stats.plain(result) is None:
            return
        if (
            result.layout is not torch.strided
            or result.is_nested
            or type(result) is not torch.Tensor
        ):
            return
        bad = ~result.detach().isfinite()
        arriving = [grad.detach() for grad in incoming if type(grad) is torch.Tensor]
        saved = {n: stats.where_not_finite(t, result) for n, t in private.saved_tensors(node)}
        inputs = [saved[name] for name in _INPUTS if saved.get(name)]
        inputs.sort(key=lambda numbers: math.isfinite(numbers[0]))
        if value.op == "sqrt" and not value.not_finite:  # it saves its result only, which is 0
            inputs = list(saved.values())
        self._close_ups[value] = {
            "nan": bool(result.isnan().any()),
            "count": int(bad.sum()),
            "size": bad.numel(),
            "operands": value.operands or next(iter(inputs), ()),
            "from_finite": all(stats.is_finite(stats.extremes(g) or (0, 0)) for g in arriving),
            "masked": any(g.shape == bad.shape and not g[bad].any() for g in arriving),
        }

    def detach(self) -> None:
        for handle in self._handles:
            handle.remove()
        self._handles.clear()

    def settle(self, backward: Backward, spoiled: int) -> NonFinite | None:
        """Enter the readings in the trace, and say where the `spoiled` leaves' NaN was made."""
        if self._failure is not None:
            raise self._failure
        edges = self._trace.edges
        pairs = stats.gather_pairs([pair for _, _, pair in self._readings])
        maker = None
        finite: set[Edge] = set()
        bad: list[tuple[Value, Value]] = []
        for (value, source, _), pair in zip(self._readings, pairs, strict=True):
            edge = value.edge(source)
            if not edges.get(edge):
                edges[edge] = pair != (0, 0)
            if stats.is_finite(pair):
                finite.add(edge)
            else:
                bad.append((value, source))
        if not spoiled:
            lost = any(
                r.scalar and r.not_finite and math.isnan(r.extremes[0]) for r in backward.roots
            )
            return NonFinite(backward, 0, None, self._trace.last_backward) if lost else None
        finite -= {value.edge(source) for value, source in bad}
        spreads = _leaves_open_to(backward, finite)
        maker = next((v for v, source in bad if spreads.get(source, source.leaves) & spoiled), None)
        _read_out(backward)
        close_up = self._close_ups.get(maker, {}) if maker else {}
        return NonFinite(backward, spoiled, maker, self._trace.last_backward, **close_up)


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


def _read_out(backward: Backward) -> None:
    """Bring the forward measurements from the device, now that a rule will want them."""
    measured = {v for value in backward.values for v in (value, *value.inputs) if v.extremes}
    pairs = stats.gather_pairs([value.extremes for value in measured])
    for value, pair in zip(measured, pairs, strict=True):
        value.extremes = pair
