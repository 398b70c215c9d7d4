"""Keeps what would show where a NaN began, at the least cost while there is none.

A small tensor is cheaper to keep for a moment than to measure, so it is measured only if a gradient
turns out not to be finite. A large one is measured at once, on its device.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import torch

from gradproof._torch import private, readings, stats
from gradproof.trace.records import Value

SMALL = 8192  # elements
_MOST_KEPT = 2048
_MOST_SOURCES = 6

Kept = dict[Value, tuple[torch.Tensor, int]]  # with the tensor's version


class Measurements:
    """The forward values of this pass and of the one before, which another loss may need."""

    def __init__(self, queue: readings.Readings) -> None:
        self._readings = queue
        self._kept: Kept = {}
        self._older: Kept = {}
        self._pairs: dict[Value, tuple[Any, Any]] = {}

    def take(self, value: Value, tensor: torch.Tensor) -> None:
        if value in self._kept or value in self._pairs or private.is_being_traced():
            return
        if len(self._kept) + len(self._pairs) >= _MOST_KEPT:
            self._make_room()
        if type(tensor) is torch.Tensor and tensor.numel() <= SMALL:
            self._kept[value] = (
                tensor.detach() if value.in_graph else tensor,
                private.version(tensor),
            )
        else:
            self._pairs[value] = stats.extremes(tensor)

    def follow_constant(
        self, value: Value, inputs: list[Value], tensor: torch.Tensor | None
    ) -> None:
        """Constants have no links, so each carries the last operations that could have spoiled it.

        `tensor` is given if this operation is one of those.
        """
        sources: tuple[Value, ...] = ()
        for source in inputs:
            if source.risky_sources is not sources:
                sources += source.risky_sources
        if tensor is not None:
            sources += (Value(value.serial, value.op, value.site, value.scalar),)
            self.take(sources[-1], tensor)
        if sources:
            value.risky_sources = sources[-_MOST_SOURCES:]

    def before_write(self, value: Value) -> None:
        if value in self._kept and value.in_graph:
            self._pairs[value] = stats.extremes(self._kept.pop(value)[0])

    def _make_room(self) -> None:
        kept, self._kept = self._kept, {}
        self._pairs.update((v, stats.extremes(t)) for v, (t, _) in kept.items() if v.in_graph)
        self._send()

    def _send(self) -> None:
        pairs, self._pairs = self._pairs, {}
        if pairs:
            self._readings.later(partial(_enter, list(pairs)), *zip(*pairs.values(), strict=True))

    def hand_over(self) -> Kept:
        """A backward pass has run. Give what it may need to `read_out`."""
        self._send()
        kept = self._older | self._kept
        self._older, self._kept = self._kept, {}
        return kept


def read_out(kept: Kept) -> None:
    """Measure the tensors that were kept, unless they have been written to since."""
    pairs = {
        value: stats.extremes(tensor)
        for value, (tensor, version) in kept.items()
        if value.extremes is None and private.version(tensor) == version
    }
    flat = readings.now([number for pair in pairs.values() for number in pair])
    _enter(list(pairs), flat[::2], flat[1::2])


def _enter(values: list[Value], lows: list[Any], highs: list[Any]) -> None:
    for value, low, high in zip(values, lows, highs, strict=True):
        value.extremes = None if low is None else (low, high)
