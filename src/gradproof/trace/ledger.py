"""The life of each `.grad`: who filled it, who changed it, who used it, and who cleared it.

It goes by the state of the gradients, not by the order of calls, so any way of clearing or
applying them counts. It is told of each event in order, once the numbers have come from the device.
A norm is None where there is no gradient, and `UNREADABLE` where it can't be measured.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from gradproof.source.sites import Site
from gradproof.trace.records import Backward, Trace
from gradproof.trace.training import Clip, Leaf, Mixture, Optimizer, Step, bits

UNREADABLE = -1.0
MOST_NORMS = 100  # steps of gradient history per parameter
_MOST_HELD = 64  # passes per gradient
_SMALLEST_LOSS_SCALE = 64  # dividing by less is averaging over batches or ranks

Norms = Sequence[float | None]


@dataclass(eq=False)
class _Contribution:
    """What one backward pass added, to all of its leaves."""

    backward: Backward
    at: int
    cleared_before: int  # the leaves that were cleared since the pass before
    settled: bool = False  # some of it was used, or it was counted as wasted, or it was not finite
    wasted: bool = False
    applied_at: int = 0  # when a step first applied some of it


@dataclass(eq=False)
class _Clipping:
    """What one line clipped between two events of another kind."""

    clip: Clip
    outcomes: set[str] = field(default_factory=set)

    def count(self, outcome: str) -> None:
        if outcome not in self.outcomes:
            self.outcomes.add(outcome)
            setattr(self.clip, outcome, getattr(self.clip, outcome) + 1)


@dataclass
class _Held:
    """What is in one `.grad`."""

    unused: deque[_Contribution] = field(default_factory=lambda: deque(maxlen=_MOST_HELD))
    newest: Backward | None = None  # unless a step has applied it
    applied_by: set[Optimizer | None] = field(default_factory=set)
    clippings: set[_Clipping] = field(default_factory=set)
    used: bool = False
    scaled: bool = False
    is_assigned: bool = False  # by the program, and not by a backward pass
    norm: float | None = None


class Ledger:
    """Turns what happens to gradients into the trace's records of leaves, steps and clips."""

    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._held: dict[Leaf, _Held] = {}
        self._clippings: dict[Site, _Clipping] = {}
        self._cleared = 0
        self._last_clear: Site | None = None
        self._norm_noted: dict[Leaf, int] = {}

    def take_over(self, leaves: Iterable[Leaf]) -> None:
        """Recording begins just after a step, which has applied the gradients that these hold."""
        for leaf in leaves:
            self._held[leaf] = _Held(applied_by={*leaf.optimizers}, used=True)

    def found(self, leaves: list[Leaf], norms: Norms) -> None:
        """What is in their `.grad` just before a backward pass."""
        empty = (None, 0, UNREADABLE)
        self.clear([leaf for leaf, norm in zip(leaves, norms, strict=True) if norm in empty])

    def filled(
        self, backward: Backward, leaves: list[Leaf], norms: Norms, at: int, step: int
    ) -> int:
        """A backward pass has ended. Returns the leaves whose gradient is not finite."""
        contribution = _Contribution(backward, at, self._cleared)
        self._cleared = 0
        self._clippings.clear()
        for leaf, norm in zip(leaves, norms, strict=True):
            leaf.gradient_at = at
            held = self._held.get(leaf) or self._held.setdefault(leaf, _Held())
            held.unused.append(contribution)
            held.is_assigned = False
            held.newest, held.norm, held.used, held.scaled = backward, norm, False, backward.scaled
            if norm is None or leaf.is_taken:  # a hook, or a sharding wrapper, has taken it away
                self._use(leaf)
        spoiled = self._measured(leaves, norms, at, step)
        contribution.settled |= bool(spoiled)
        return spoiled

    def returned(self, leaves: list[Leaf], norms: Norms, at: int, step: int) -> int:
        """The same for `autograd.grad`, whose results the program has in its own hands."""
        for leaf in leaves:
            leaf.differentiated = True
        return self._measured(leaves, norms, at, step)

    def _measured(self, leaves: list[Leaf], norms: Norms, at: int, step: int) -> int:
        for leaf, norm in zip(leaves, norms, strict=True):
            _note_gradient(leaf, norm, at, step)
            # If no step will note it. Of several passes in one step, the last has the sum.
            if leaf.is_taken or not (leaf.optimizers and leaf.optimizers[-1].holds & leaf.bit):
                if self._norm_noted.get(leaf) == step and len(leaf.norms) < MOST_NORMS:
                    del leaf.norms[-1:]
                self._norm_noted[leaf] = step
                _note_norm(leaf, norm)
        return not_finite(leaves, norms)

    def read(self, leaf: Leaf) -> None:
        """The program looked at the gradient itself."""
        leaf.grad_read = True
        for clipping in self._held[leaf].clippings if leaf in self._held else ():
            clipping.count("read")
        self._use(leaf)

    def replaced(self, leaf: Leaf, site: Site) -> None:
        """The program put a gradient of its own making into `.grad`."""
        self._use(leaf)
        self._held[leaf], leaf.assigned_at = _Held(used=True, is_assigned=True), site

    def clear(self, leaves: Iterable[Leaf], site: Site | None = None) -> None:
        self._last_clear = site or self._last_clear
        for leaf in leaves:
            self._cleared |= leaf.bit if site else 0
            held = self._held.pop(leaf, None)
            if held is None:
                continue
            for clipping in held.clippings:
                clipping.count("cleared_unused")
            if not held.used:
                self._discard(leaf, held)

    def _discard(self, leaf: Leaf, held: _Held) -> None:
        leaf.discarded += 1
        leaf.cleared_at = self._last_clear
        for contribution in held.unused:
            if not contribution.settled:
                contribution.settled = contribution.wasted = True
                contribution.backward.wasted += 1
                contribution.backward.wasted_at = leaf.cleared_at

    def clipped(self, new: Clip, leaves: list[Leaf]) -> None:
        clip = self._trace.clips.setdefault(new.site, new)
        clip.leaves |= bits(leaves)
        clipping = self._clippings.setdefault(clip.site, _Clipping(clip))
        helds = [held for leaf in leaves if (held := self._held.get(leaf))]
        waiting = [held for held in helds if held.newest is not None or held.is_assigned]
        for held in waiting:
            held.clippings.add(clipping)
        if any(held.scaled for held in waiting):
            clipping.count("still_scaled")
        if not new.given_tensors:
            clipping.count("given_nothing")
        if not waiting:
            clipping.count("too_late" if helds else "too_early")

    def unscaled(self, leaves: Iterable[Leaf] | None = None) -> None:
        """The loss scale was taken out of these gradients, or the program has asked for it."""
        for leaf in self._held if leaves is None else leaves:
            if leaf in self._held:
                self._held[leaf].scaled = False

    def divided_by_scale(self, leaves: list[Leaf]) -> None:
        """A GradScaler, or the fused optimizer in its place, unscales whatever is in them."""
        for leaf in leaves:
            for each in self._held[leaf].unused if leaf in self._held else ():
                each.backward.shrunk |= 0 if each.backward.scaled else leaf.bit
        self.unscaled(leaves)

    def rescaled(self, leaves: list[Leaf], factor: float) -> None:
        """The program multiplied these gradients by a number."""
        unscales = 0 < factor * _SMALLEST_LOSS_SCALE <= 1
        for held in filter(None, map(self._held.get, leaves)):
            was_scaled, held.scaled = held.scaled, held.scaled and not unscales
            if held.newest is None:  # decayed on purpose, to serve as momentum
                held.applied_by.clear()
            roots = held.newest.roots if held.newest else []
            undoes = was_scaled or any(math.isclose(root.factor * factor, 1) for root in roots)
            for clipping in held.clippings if unscales and undoes else ():
                clipping.count("still_scaled")

    def applied_by_hand(self, leaf: Leaf, site: Site, step: int) -> None:
        held = self._held.get(leaf)
        if held is None or held.newest is None or leaf.optimizers:
            return
        if None in held.applied_by:
            record = self._trace.by_hand.setdefault(site, Step(site, step, count=0))
            record.count += step != record.last
            record.last = step
            record.uncleared |= leaf.bit
            record.uncleared_at = held.newest.site
        self._apply(leaf, held, None)

    def applied(
        self, optimizer: Optimizer, step: Step, leaves: list[Leaf], norms: Norms, at: int
    ) -> None:
        """The optimizer is about to read the gradients. With a closure it may do so again."""
        self._clippings.clear()
        for leaf, norm in zip(leaves, norms, strict=True):
            held = self._held.get(leaf)
            if held is not None and held.is_assigned:
                self._apply(leaf, self._held.pop(leaf), optimizer, at)
                held = None
            if norm is None or (norm == 0 and (held is None or held.norm != 0)):
                self.clear([leaf])
                if norm is not None and self._trace.backward_calls and not leaf.gradients.last:
                    leaf.gradient_at = leaf.gradient_at if leaf.is_padded else at
                continue
            step.present |= leaf.bit
            step.non_finite |= leaf.bit if _is_spoiled(norm) else 0
            if held is None:  # the program, or compiled code, has put it there
                step.fresh |= leaf.bit
                leaf.gradient_at = at
                _note_gradient(leaf, norm, at, step.number)
            else:
                _describe(step, optimizer, leaf.bit, held, norm)
                self._apply(leaf, held, optimizer, at)

    def applied_unrecorded(self, step: Step, leaves: list[Leaf], norms: Norms) -> None:
        """The same where the passes were not recorded, so that only the norms are known."""
        flowing = [leaf for leaf, norm in zip(leaves, norms, strict=True) if norm]
        for leaf in flowing:
            leaf.gradients.note(step.number)
            leaf.nonzero_gradients.note(step.number)
        step.present = step.fresh = step.trainable if len(flowing) == len(leaves) else bits(flowing)
        step.non_finite = not_finite(leaves, norms)

    def stepped(self, optimizer: Optimizer, step: Step, leaves: list[Leaf], norms: Norms) -> None:
        """The step is complete. `norms` are those of the gradients that it was first given."""
        for leaf, norm in zip(leaves, norms, strict=True):
            is_noted = leaf.is_taken or step.skipped or optimizer is not leaf.optimizers[-1]
            if step.trainable & leaf.bit and not is_noted:
                _note_norm(leaf, norm)
        optimizer.skips += step.skipped
        optimizer.skips_in_a_row = optimizer.skips_in_a_row + 1 if step.skipped else 0
        optimizer.add(step)

    def stepped_unseen(self, optimizer: Optimizer, step: Step, moved: list[Leaf]) -> None:
        """A step ran inside compiled code, so its gradients can only be inferred."""
        step.present = step.fresh = bits(moved)
        for leaf in moved:
            self._use(leaf)
            self._held.pop(leaf, None)
            if not leaf.backwards:
                leaf.gradient_at = leaf.nonzero_at = self._trace.clock
            leaf.updated = leaf.has_moved = True
        optimizer.add(step)

    def _apply(self, leaf: Leaf, held: _Held, by: Optimizer | None, at: int = 0) -> None:
        for contribution in held.unused:
            contribution.applied_at = contribution.applied_at or at
            contribution.backward.applied |= leaf.bit
        for clipping in held.clippings:
            clipping.count("applied")
        held.clippings.clear()
        self._use(leaf)
        held.unused.clear()
        held.newest = None
        held.applied_by.add(by)

    def _use(self, leaf: Leaf) -> None:
        held = self._held.get(leaf)
        if held is not None and not held.used:
            held.used = True
            for contribution in held.unused:
                contribution.backward.used |= leaf.bit
                contribution.backward.wasted -= contribution.wasted
                contribution.settled, contribution.wasted = True, False


def _describe(step: Step, optimizer: Optimizer, bit: int, held: _Held, norm: float) -> None:
    """Enter in `step` where one gradient has come from."""
    step.scaled |= bit if held.scaled else 0
    if norm == 0 or optimizer not in held.applied_by:
        step.fresh |= bit
        if norm and held.newest is None and (other := next(iter(held.applied_by), None)):
            step.twice |= bit
            step.applied_by = other
    elif held.newest is not None:
        step.uncleared |= bit
        step.uncleared_at = held.newest.site
    if len(held.unused) > 1:
        *earlier, last = held.unused
        for first in earlier:
            if first.backward.site is not last.backward.site:
                was_applied = 0 < first.applied_at < last.at
                mixture = Mixture(first.backward, last.backward, was_applied, last.cleared_before)
                step.mixtures[mixture] = step.mixtures.get(mixture, 0) | bit


def not_finite(leaves: list[Leaf], norms: Norms) -> int:
    if math.isfinite(sum(filter(None, norms))):
        return 0
    return bits(leaf for leaf, norm in zip(leaves, norms, strict=True) if _is_spoiled(norm))


def _is_spoiled(norm: float | None) -> bool:
    return norm is not None and not math.isfinite(norm)


def _note_gradient(leaf: Leaf, norm: float | None, at: int, step: int) -> None:
    leaf.gradients.note(step)
    leaf.unreadable = norm == UNREADABLE
    if norm != 0:  # what can't be read is not called zero
        leaf.nonzero_at = at
        leaf.nonzero_gradients.note(step)


def _note_norm(leaf: Leaf, norm: float | None) -> None:
    if len(leaf.norms) < MOST_NORMS:
        leaf.norms.append(None if norm == UNREADABLE or _is_spoiled(norm) else norm)
