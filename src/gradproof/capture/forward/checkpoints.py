"""Compares what a checkpoint computes in backward with what it computed in forward."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from types import FrameType
from typing import Any, NamedTuple

import torch

from gradproof._torch import private, stats
from gradproof._torch.graph import grad_fn
from gradproof._torch.readings import Readings
from gradproof.source.frames import Sites, frames
from gradproof.source.sites import Site
from gradproof.trace.records import Recomputation, Trace, Value

_PASSES = 3  # a recomputation that differs does so at once


class Sample(NamedTuple):
    """Some elements of a tensor that a checkpoint will compute again."""

    values: torch.Tensor
    storage: object  # equal for tensors that share their memory
    checkpoint: Site
    operation: Site | None


class Checkpoints:
    """Takes samples during the first passes only."""

    def __init__(self, trace: Trace, sites: Sites, readings: Readings) -> None:
        self._trace = trace
        self._sites = sites
        self._readings = readings

    def sample(self, tensor: torch.Tensor, frame: FrameType) -> Sample | None:
        """Of a tensor that is saved inside a non-reentrant checkpoint."""
        if self._trace.backward_calls >= _PASSES or private.is_being_traced():
            return None
        values = stats.sample(tensor)
        if values is None:
            return None
        inside = (
            f for f in frames(frame) if f.f_globals.get("__name__") == private.CHECKPOINT_MODULE
        )
        checkpoint = self._sites.deep([frame, *inside][-1])
        return Sample(values, private.storage(tensor), checkpoint, self._sites.at(frame))

    def left(self, output: torch.Tensor, value: Value) -> None:
        """A reentrant checkpoint has returned. Its node keeps the sample."""
        node = grad_fn(output)
        if node is not None and self._trace.backward_calls < _PASSES and output.output_nr == 0:
            if (values := stats.sample(output)) is not None:
                node.metadata[Sample] = Sample(values, object(), value.site, None)

    def runs_again(self, outputs: Sequence[Any]) -> None:
        node = private.running_node()
        first = None if node is None else node.metadata.pop(Sample, None)
        if first is not None and outputs and (values := stats.sample(outputs[0])) is not None:
            self.compare(first, first._replace(values=values, storage=None))

    def compare(self, first: Sample, again: Sample) -> None:
        # Weights and running statistics are not computed again: they are the same tensors.
        if first.values.shape == again.values.shape and first.storage != again.storage:
            found = Recomputation(first.checkpoint, self._trace.step, 0.0, first.operation)
            difference = stats.relative_difference(first.values, again.values)
            self._readings.later(partial(self._note, found), [difference])

    def _note(self, found: Recomputation, differences: list[float]) -> None:
        known = self._trace.recomputations.setdefault(found.site, found)
        if differences[0] > 2 * known.difference:
            self._trace.recomputations[found.site] = found._replace(difference=differences[0])
