"""The life of each `.grad`: who filled it, who used it, who cleared it, and what changed.

It goes by the state of the gradients, not by the order of calls, so any way of clearing or
applying them counts.
"""

from __future__ import annotations

import math
import sys
import weakref
from collections import defaultdict, deque
from collections.abc import Iterable, MutableMapping
from dataclasses import dataclass, field
from types import FrameType

import torch

from gradproof._torch import private, stats
from gradproof.capture.state.parameter_names import Names
from gradproof.capture.state.tensors import Registry
from gradproof.capture.state.write_log import WriteLog
from gradproof.source.sites import Site
from gradproof.trace import optable
from gradproof.trace.records import Backward, CutKind, Leaf, Optimizer, Step, Trace, Value, Write

_MOST_HELD = 64  # passes per gradient
MOST_NORMS = 100  # steps of gradient history per parameter


@dataclass(eq=False)
class _Contribution:
    """What one backward pass added, to all of its leaves."""

    backward: Backward
    settled: bool = False  # some of it was used, or it was counted as wasted, or it was not finite
    wasted: bool = False
    applied_at: int = 0  # when a step first applied some of it


@dataclass
class _Held:
    """What is in one `.grad`."""

    unused: deque[_Contribution] = field(default_factory=lambda: deque(maxlen=_MOST_HELD))
    newest: Backward | None = None  # unless a step has applied it
    applied_by: set[Optimizer | None] = field(default_factory=set)
    filled_at: int = 0
    used: bool = False
    norm: float | None = None


class GradientLog:
    def __init__(self, trace: Trace, registry: Registry, names: Names, writes: WriteLog) -> None:
        self._trace = trace
        self._registry = registry
        self._names = names
        self._writes = writes
        self._held: dict[Leaf, _Held] = {}
        self._fingerprints: dict[Leaf, tuple[int | None, int]] = {}
        self._enrolled: MutableMapping[torch.optim.Optimizer, tuple[Optimizer, list[Leaf]]]
        self._enrolled = weakref.WeakKeyDictionary()
        self.last_clear: Site | None = None

    def meet(self, optimizers: Iterable[torch.optim.Optimizer], site: Site) -> None:
        for optimizer in optimizers:
            if "param_groups" in vars(optimizer) and optimizer not in self._enrolled:
                self.enrol(optimizer, site)

    def enrol(
        self, optimizer: torch.optim.Optimizer, site: Site, made_here: bool = False
    ) -> tuple[Optimizer, list[Leaf]]:
        """The optimizer's record and its leaves, both brought up to date."""
        record, _ = self._enrolled.get(optimizer, (None, None))
        if record is None:
            made = site if made_here else None
            record = Optimizer(type(optimizer).__name__, made, self._trace.clock)
            self._trace.optimizers.append(record)
        tensors = [tensor for group in optimizer.param_groups for tensor in group["params"]]
        leaves = [self._registry.leaf(tensor, site) for tensor in tensors if tensor.is_leaf]
        for leaf in leaves:
            if not record.leaves & leaf.bit:
                record.leaves |= leaf.bit
                leaf.optimizers.append(record)
        self._enrolled[optimizer] = record, leaves
        if made_here and any(not leaf.name for leaf in leaves):  # before a variable is reused
            self._names.search(sys._getframe(), [])
        return record, leaves

    def before_backward(self, leaves: list[Leaf]) -> None:
        self._drop_cleared([leaf for leaf in leaves if leaf in self._held])
        self.look_for_updates([leaf for leaf in leaves if not self._has_stepped(leaf)])

    def after_backward(self, backward: Backward, leaves: list[Leaf]) -> int:
        """Take in the new gradients. Returns the leaves whose gradient is not finite."""
        spoiled, contribution = 0, _Contribution(backward)
        for leaf, norm in zip(leaves, stats.norms(self._grads(leaves)), strict=True):
            leaf.reached = True
            leaf.backwards += 1
            leaf.last_backward = self._trace.clock
            held = self._held.setdefault(leaf, _Held())
            held.unused.append(contribution)
            held.filled_at = self._trace.clock
            held.newest, held.norm, held.used = backward, norm, False
            leaf.nonzero |= norm != 0  # what can't be read is not called zero
            if norm is not None and not math.isfinite(norm):
                spoiled |= leaf.bit
            if not leaf.optimizers:
                _note_norm(leaf, norm)
        contribution.settled = bool(spoiled)
        return spoiled

    def returned(self, gradients: list[tuple[Leaf, torch.Tensor]]) -> int:
        """The same for `autograd.grad`, whose results the program has in its own hands."""
        spoiled = 0
        norms = stats.norms([grad for _, grad in gradients])
        for (leaf, _), norm in zip(gradients, norms, strict=True):
            leaf.differentiated = True
            leaf.nonzero |= norm != 0
            if norm is not None and not math.isfinite(norm):
                spoiled |= leaf.bit
            if not leaf.optimizers:
                _note_norm(leaf, norm)
        return spoiled

    def read(self, leaf: Leaf) -> None:
        """The program looked at the gradient itself."""
        leaf.grad_read = True
        self._use(leaf)

    def clear(self, leaf: Leaf) -> None:
        held = self._held.pop(leaf, None)
        if held is not None and not held.used:
            leaf.discarded += 1
            leaf.cleared_at = self.last_clear
            for contribution in held.unused:
                if not contribution.settled:
                    contribution.settled = contribution.wasted = True
                    contribution.backward.wasted += 1
                    contribution.backward.wasted_at = leaf.cleared_at

    def cleared(self, optimizer: torch.optim.Optimizer, site: Site) -> None:
        self.last_clear = site
        self._writes.last = self._trace.tick()
        for leaf in self._enrolled.get(optimizer, (None, ()))[1]:
            self.clear(leaf)

    def update_by_hand(self, inputs: list[Value], site: Site, in_place: bool) -> None:
        """A leaf, or its `.data`, was combined with a gradient, as in `p -= rate * p.grad`."""
        for value in inputs:
            aliases = [
                cut.leaves for cut in value.cuts if cut.kind in (CutKind.DATA, CutKind.DETACH)
            ]
            leaves = value.leaves if value.leaf else sum(aliases[-1:])
            for leaf in self._trace.each(leaves if leaves.bit_count() == 1 else 0):
                leaf.lost_update = leaf.lost_update if in_place else site
                self._trace.updates_by_hand |= in_place and bool(leaf.optimizers) and leaf.updated
                held = self._held.get(leaf)
                if held is None or held.newest is None or leaf.optimizers:
                    continue
                if None in held.applied_by:
                    step = self._trace.by_hand.setdefault(site, Step(site))
                    step.uncleared += 1
                    step.uncleared_leaves |= leaf.bit
                    step.uncleared_at = held.newest.site
                held.newest = None
                held.applied_by.add(None)

    def step(self, optimizer: torch.optim.Optimizer, site: Site, frame: FrameType) -> Step:
        """A step begins: remember the weights so that an update can be seen."""
        record, leaves = self.enrol(optimizer, site)
        if unnamed := [leaf for leaf in leaves if self._names.need(leaf)]:
            self.meet(self._names.search(frame, unnamed), site)
        self.look_for_updates([leaf for leaf in leaves if leaf not in self._fingerprints])
        return record.steps.get(site) or Step(site)

    def apply(self, optimizer: torch.optim.Optimizer, step: Step, first: bool) -> None:
        """The optimizer is about to read the gradients; with a closure it may do so again."""
        record, leaves = self._enrolled[optimizer]
        record.steps[step.site] = step
        step.count += first
        grads = self._grads(leaves)
        present = fresh = piled = 0
        foreign: defaultdict[Backward, int] = defaultdict(int)
        now = self._trace.tick()
        for leaf, grad, norm in zip(leaves, grads, self._norms_now(leaves, grads), strict=True):
            tensor = self._registry.tensor_of(leaf)
            leaf.trainable = tensor is not None and tensor.requires_grad
            record.trained |= leaf.bit if leaf.trainable else 0
            if first and leaf.trainable and record is leaf.optimizers[-1]:
                _note_norm(leaf, norm)
            held = self._held.get(leaf)
            if grad is None or (norm == 0 and (held is None or held.norm != 0)):
                self.clear(leaf)
                leaf.reached |= grad is not None and self._trace.backward_calls > 0
                continue
            present |= leaf.bit
            leaf.reached = True
            leaf.nonzero |= norm != 0
            leaf.stepped_non_finite |= norm is not None and not math.isfinite(norm)
            if held is None or norm == 0 or record not in held.applied_by:
                fresh |= leaf.bit
            elif held.newest is not None:
                piled |= leaf.bit
                step.uncleared_at = held.newest.site
            if held is not None:
                for earlier in held.unused:
                    if held.newest and 0 < earlier.applied_at < held.filled_at:
                        if earlier.backward.site is not held.newest.site:
                            foreign[earlier.backward] |= leaf.bit
                            step.uncleared_at = held.newest.site
                    earlier.applied_at = earlier.applied_at or now
                self._use(leaf)
                held.newest, held.norm = None, norm
                held.applied_by.add(record)
        for backward, mask in foreign.items():
            step.from_other_loss[backward] = (
                step.from_other_loss.get(backward, (0, 0))[0] + 1,
                mask,
            )
        step.uncleared += bool(piled)
        step.uncleared_leaves |= piled
        if first and not present:
            step.empty += 1
            step.early += self._trace.last_forward > self._trace.last_backward
        elif first and not fresh and not piled:
            step.repeated += 1

    def versions(self, optimizer: torch.optim.Optimizer) -> list[int]:
        return [private.version(t) for group in optimizer.param_groups for t in group["params"]]

    def stepped(self, optimizer: torch.optim.Optimizer, site: Site, versions: list[int]) -> None:
        """Log the step as a write. A fused optimizer changes the weights and not their version."""
        write = Write(self._trace.tick(), site, optable.STEP)
        write.versioned = versions != self.versions(optimizer)
        _, leaves = self._enrolled[optimizer]
        for tensor in map(self._registry.tensor_of, leaves):
            if tensor is not None and tensor.grad is not None:
                self._writes.log(private.storage_id(tensor), write)
        self.look_for_updates(leaves)

    def weights(self) -> dict[torch.optim.Optimizer, list[int]]:
        return {optimizer: self.versions(optimizer) for optimizer in self._enrolled}

    def stepped_unseen(
        self, weights: dict[torch.optim.Optimizer, list[int]], site: Site, frame: FrameType
    ) -> bool:
        """Count a step for each optimizer whose weights changed inside compiled code."""
        moved = [each for each, versions in weights.items() if versions != self.versions(each)]
        for optimizer in moved:
            step = self.step(optimizer, site, frame)
            record, leaves = self.enrol(optimizer, site)
            record.steps[site] = step
            step.count += 1
            changes = zip(weights[optimizer], self.versions(optimizer), strict=False)
            for leaf, (before, after) in zip(leaves, changes, strict=False):
                record.trained |= leaf.bit if leaf.trainable else 0
                if before != after:
                    leaf.nonzero |= not leaf.reached
                    leaf.reached = leaf.updated = True
                    self._use(leaf)
        return bool(moved)

    def look_for_updates(self, leaves: Iterable[Leaf]) -> None:
        tensors = {
            leaf: tensor
            for leaf in leaves
            if leaf.trainable
            and not leaf.updated
            and (tensor := self._registry.tensor_of(leaf)) is not None
        }
        for leaf, now in zip(tensors, stats.fingerprints(list(tensors.values())), strict=True):
            before, generation = self._fingerprints.get(leaf, (now, leaf.born))
            leaf.updated = generation == leaf.born and before != now
            self._fingerprints[leaf] = (now, leaf.born)

    def close(self) -> None:
        self.look_for_updates(list(self._fingerprints))

    def _norms_now(
        self, leaves: list[Leaf], grads: list[torch.Tensor | None]
    ) -> list[float | None]:
        """The norms from the last backward, if nothing has been written since."""
        known = [held.norm if (held := self._held.get(leaf)) else None for leaf in leaves]
        complete = all((g is None) == (n is None) for g, n in zip(grads, known, strict=True))
        untouched = self._writes.last < self._trace.last_backward and not private.in_backward()
        return known if complete and untouched else stats.norms(grads)

    def _has_stepped(self, leaf: Leaf) -> bool:
        return any(optimizer.steps for optimizer in leaf.optimizers)

    def _use(self, leaf: Leaf) -> None:
        held = self._held.get(leaf)
        if held is not None:
            held.used = True
            for contribution in held.unused:
                contribution.backward.used |= leaf.bit
                contribution.backward.wasted -= contribution.wasted
                contribution.settled, contribution.wasted = True, False
            held.unused.clear()

    def _drop_cleared(self, leaves: list[Leaf]) -> None:
        grads = self._grads(leaves)
        for leaf, grad, norm in zip(leaves, grads, stats.norms(grads), strict=True):
            if grad is None or norm == 0 or norm is None:
                self.clear(leaf)
            elif norm != self._held[leaf].norm:  # decayed on purpose, to serve as momentum
                self._held[leaf].applied_by.clear()

    def _grads(self, leaves: list[Leaf]) -> list[torch.Tensor | None]:
        tensors = map(self._registry.tensor_of, leaves)
        return [t.grad if t is not None and t.is_leaf else None for t in tensors]


def _note_norm(leaf: Leaf, norm: float | None) -> None:
    if len(leaf.norms) < MOST_NORMS:
        leaf.norms.append(norm if norm is not None and math.isfinite(norm) else None)
