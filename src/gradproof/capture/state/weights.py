"""Notices which leaves move, and which a step leaves NaN or inf."""

from __future__ import annotations

import math
from collections.abc import Iterable
from functools import partial

import torch

from gradproof._torch import stats
from gradproof._torch.readings import Readings
from gradproof.capture.state.tensors import Registry
from gradproof.trace.ledger import Norms
from gradproof.trace.records import NonFiniteWeights, Trace
from gradproof.trace.training import Leaf, Optimizer, Step

_FIRST_COUNT = 4  # steps; the elements that have moved are counted again each time that it doubles


class Weights:
    """A norm that changes shows an update cheaply; a digest decides where it does not."""

    def __init__(self, trace: Trace, registry: Registry, readings: Readings) -> None:
        self._trace = trace
        self._registry = registry
        self._readings = readings
        self.start_afresh()

    def start_afresh(self) -> None:
        self._digests: dict[Leaf, tuple[int | None, int]] = {}  # with the leaf's generation
        self._norms: dict[Leaf, float | None] = {}
        self._known: set[Leaf] = set()
        # Of each 16-bit leaf: some elements, and which of them had a gradient.
        self._samples: dict[Leaf, tuple[torch.Tensor, torch.Tensor]] = {}

    def before_step(self, leaves: list[Leaf]) -> None:
        new = [leaf for leaf in leaves if leaf.trainable and leaf not in self._known]
        if new:
            self._known.update(new)
            self.look_for_updates(new)
            norms = stats.norms(self._tensors(new))
            self._readings.later(
                lambda norms: self._norms.update(zip(new, norms, strict=True)), norms
            )

    def sample(self, leaves: list[Leaf]) -> None:
        """Keep a few elements of the leaves whose updates may round away."""
        narrow = [
            leaf for leaf in leaves if leaf.dtype.endswith("16") and leaf not in self._samples
        ]
        for leaf, tensor in zip(narrow, self._tensors(narrow), strict=True):
            if tensor is not None and tensor.grad is not None:
                values, gradient = stats.sample(tensor), stats.sample(tensor.grad)
                if values is not None and gradient is not None and values.shape == gradient.shape:
                    self._samples[leaf] = values, gradient != 0

    def after_step(self, optimizer: Optimizer, step: Step, leaves: list[Leaf]) -> None:
        leaves = [leaf for leaf in leaves if leaf in self._known]
        weighed = partial(self._weighed, optimizer, step, leaves)
        self._readings.later(weighed, stats.norms(self._tensors(leaves)))
        # The last look may come too late: a model that is local to a function is gone by then.
        if optimizer.calls >= _FIRST_COUNT and optimizer.calls.bit_count() == 1:
            self._count_moved([leaf for leaf in leaves if leaf in self._samples])

    def _weighed(self, optimizer: Optimizer, step: Step, leaves: list[Leaf], norms: Norms) -> None:
        spoiled = 0
        for leaf, norm in zip(leaves, norms, strict=True):
            before, self._norms[leaf] = self._norms.get(leaf), norm
            if norm != before and norm is not None and before is not None and math.isfinite(before):
                leaf.updated = leaf.has_moved = True
                spoiled |= 0 if math.isfinite(norm) else leaf.bit
        if spoiled and not step.non_finite and not self._trace.non_finite_weights:
            found = NonFiniteWeights(optimizer, step.site, step.number, spoiled)
            self._trace.non_finite_weights.append(found)
        self.look_for_updates(leaf for leaf in leaves if step.present & leaf.bit)

    def look_for_updates(self, leaves: Iterable[Leaf]) -> None:
        still = [leaf for leaf in leaves if leaf.trainable and not leaf.updated]
        if still:
            digests = [None if t is None else stats.digest(t) for t in self._tensors(still)]
            self._readings.later(partial(self._compare, [(f, f.born) for f in still]), digests)

    def _compare(self, leaves: list[tuple[Leaf, int]], digests: list[int | None]) -> None:
        for (leaf, born), now in zip(leaves, digests, strict=True):
            if now is not None:
                before, generation = self._digests.get(leaf, (now, born))
                leaf.updated |= generation == born and before != now
                leaf.has_moved |= leaf.updated
                self._digests[leaf] = now, born

    def catch_up(self) -> None:
        """Take a last look, before the trace is judged."""
        self.look_for_updates(list(self._digests))
        self._count_moved(list(self._samples))

    def _count_moved(self, leaves: list[Leaf]) -> None:
        for leaf, tensor in zip(leaves, self._tensors(leaves), strict=True):
            before, had_gradient = self._samples[leaf]
            now = None if tensor is None else stats.sample(tensor)
            if now is not None and (now.shape, now.device) == (before.shape, before.device):
                counts = [((now != before) & had_gradient).sum(), had_gradient.sum()]
                self._readings.later(partial(_note_share, leaf), counts)

    def _tensors(self, leaves: Iterable[Leaf]) -> list[torch.Tensor | None]:
        return [self._registry.tensor_of(leaf) for leaf in leaves]


def _note_share(leaf: Leaf, counts: list[int]) -> None:
    moved, of = counts
    leaf.share_moved = moved / of if of else None
