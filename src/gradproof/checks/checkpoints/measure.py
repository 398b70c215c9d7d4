"""Compares what a checkpoint computes in backward with what it computed in forward.

A non-reentrant checkpoint describes each saved tensor by its shape and type, in forward and again
in backward, and compares the two descriptions. Ours carry a sample of the values as well.
"""

from __future__ import annotations

import sys
from collections.abc import Iterable, Sequence
from functools import partial
from types import FrameType, ModuleType
from typing import Any, NamedTuple

import torch

from gradproof._torch import private, stats
from gradproof._torch.graph import grad_fn
from gradproof._torch.operations import tensors_in
from gradproof._torch.patches import Patch, PatchOnImport
from gradproof.capture.check import AppliedFunction, Check, Hook
from gradproof.checks.checkpoints.rule_wrong_backward import Recomputation, Recomputations
from gradproof.source.frames import frames
from gradproof.source.sites import Site

_PASSES = 3  # a recomputation that differs does so at once


class Sample(NamedTuple):
    """Some elements of a tensor that a checkpoint will compute again."""

    values: torch.Tensor
    storage: object  # equal for tensors that share their memory
    checkpoint: Site
    operation: Site | None


class _Description(dict[str, Any]):
    """Compares as PyTorch's own description does."""

    check: Checkpoints
    sample: Sample | None

    def __ne__(self, other: object) -> bool:
        again = getattr(other, "sample", None)
        if self.sample is not None and again is not None:
            self.check.safely(self.check.compare, self.sample, again)
        return super().__ne__(other)


class Checkpoints(Check):
    subject = "what checkpoints recompute"
    rules = ("wrong-backward",)

    def patches(self) -> Iterable[Hook]:
        yield PatchOnImport(private.CHECKPOINT_MODULE, self._patch)

    def _patch(self, module: ModuleType) -> Iterable[Patch]:
        if "default" in getattr(module, private.CHECKPOINT_CHECKS, ()):
            yield Patch(module, private.CHECKPOINT_CHECKS, self._with_samples)

    def _with_samples(self, checks: dict[str, Any]) -> dict[str, Any]:
        def describe(tensor: Any) -> Any:
            own = checks["default"](tensor)
            if self.context.is_unrecorded or not isinstance(own, dict):
                return own
            description = _Description(own)
            description.check = self
            description.sample = self.safely(self._sample, tensor, sys._getframe(1))
            return description

        return {**checks, "default": describe}

    def _sample(self, tensor: torch.Tensor, frame: FrameType) -> Sample | None:
        if self.trace.backward_calls >= _PASSES or private.is_being_traced():
            return None
        if (values := stats.sample(tensor)) is None:
            return None
        sites, module = self.context.recorder.sites, private.CHECKPOINT_MODULE
        inside = [each for each in frames(frame) if each.f_globals.get("__name__") == module]
        checkpoint = sites.deep([frame, *inside][-1])
        return Sample(values, private.storage(tensor), checkpoint, sites.at(frame))

    def function_applied(self, call: AppliedFunction) -> None:
        """The node of a reentrant checkpoint keeps a sample of its first output."""
        if self.trace.backward_calls >= _PASSES or not any(map(callable, call.args)):
            return
        for output in tensors_in([call.result])[:1]:
            node, value = grad_fn(output), self.value_of(output)
            if node is not None and value and (values := stats.sample(output)) is not None:
                node.metadata[Sample] = Sample(values, object(), value.site, None)

    def inner_backward(self, outputs: Sequence[Any]) -> None:
        node = private.running_node()
        first = None if node is None else node.metadata.pop(Sample, None)
        if first is not None and outputs and (values := stats.sample(outputs[0])) is not None:
            self.compare(first, first._replace(values=values, storage=None))

    def compare(self, first: Sample, again: Sample) -> None:
        # Weights and running statistics are not computed again: they are the same tensors.
        if first.values.shape == again.values.shape and first.storage != again.storage:
            found = Recomputation(first.checkpoint, self.trace.step, 0.0, first.operation)
            difference = stats.relative_difference(first.values, again.values)
            self.later(partial(self._note, found), [difference])

    def _note(self, found: Recomputation, differences: list[float]) -> None:
        records = self.trace.window_records[Recomputations]
        if differences[0] > 2 * records.setdefault(found.site, found).difference:
            records[found.site] = found._replace(difference=differences[0])


CHECKS = [Checkpoints]
