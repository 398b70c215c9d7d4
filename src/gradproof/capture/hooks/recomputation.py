"""Rides on the check that a non-reentrant checkpoint makes of the tensors that it recomputes.

PyTorch describes each saved tensor by its shape and type, in forward and again in backward, and
compares the two descriptions. Ours carry a sample of the values as well.
"""

from __future__ import annotations

import sys
from types import ModuleType
from typing import Any

from gradproof._torch import private
from gradproof._torch.patches import OnImport, Patch
from gradproof.capture.forward.checkpoints import Sample
from gradproof.capture.hooks.context import Context


class _Description(dict[str, Any]):
    """Compares as PyTorch's own description does."""

    context: Context
    sample: Sample | None

    def __ne__(self, other: object) -> bool:
        again = getattr(other, "sample", None)
        if self.sample is not None and again is not None:
            self.context.safely(self.context.recorder.checkpoints.compare, self.sample, again)
        return super().__ne__(other)


class Recomputation:
    """A hook that waits for PyTorch's checkpoint module to be imported."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._waiting: OnImport | None = None
        self._patch: Patch | None = None

    def apply(self) -> None:
        self._waiting = self._waiting or OnImport(private.CHECKPOINT_MODULE, self._hook)

    def undo(self) -> None:
        if self._waiting is not None:
            self._waiting.cancel()
        if self._patch is not None:
            self._patch.undo()
        self._waiting = self._patch = None

    def _hook(self, module: ModuleType) -> None:
        if "default" in getattr(module, private.CHECKPOINT_CHECKS, ()):
            self._patch = Patch(module, private.CHECKPOINT_CHECKS, self._with_samples)
            self._patch.apply()

    def _with_samples(self, checks: dict[str, Any]) -> dict[str, Any]:
        context = self._context

        def describe(tensor: Any) -> Any:
            own = checks["default"](tensor)
            if context.is_unrecorded or not isinstance(own, dict):
                return own
            description, sample = _Description(own), context.recorder.checkpoints.sample
            description.context = context
            description.sample = context.safely(sample, tensor, sys._getframe(1))
            return description

        return {**checks, "default": describe}
