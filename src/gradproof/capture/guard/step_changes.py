"""Asks for a recording when the optimizer steps between two recordings show a change."""

from __future__ import annotations

import weakref
from collections.abc import MutableMapping
from dataclasses import dataclass, field

from gradproof._torch import private
from gradproof.capture.guard.shapes import Shape
from gradproof.capture.hooks.context import Context
from gradproof.capture.state.steps import RunningStep
from gradproof.trace.training import Leaf, Optimizer, bits

# Steps without a gradient, and with one of zero, after which the rules have something to say.
_MISSING_FOR, _ZERO_FOR = 3, 16


@dataclass
class _LastStep:
    """One optimizer, as it was at its last step."""

    parameters: tuple[int, int] | None = None  # its leaves, and those that require a gradient
    ended: dict[str, int] = field(default_factory=dict)  # leaves that recording was requested for
    # Some leaves, each with the id and the version of the gradient that the last step applied.
    applied: list[tuple[Leaf, int, int]] = field(default_factory=list)
    uncleared: int = 0  # the leaves that were last found so


class StepChanges:
    """It costs little beyond the gradients' norms, which every step measures."""

    def __init__(self, context: Context) -> None:
        self._context, self._requests = context, context.requests
        self._last: MutableMapping[Optimizer, _LastStep] = weakref.WeakKeyDictionary()

    def _last_of(self, record: Optimizer) -> _LastStep:
        return self._last.get(record) or self._last.setdefault(record, _LastStep())

    def measured(self, running: RunningStep) -> None:
        """Has a gradient gone missing, or become zero?"""
        record, number, ended = (
            running.record,
            running.step.number,
            self._last_of(running.record).ended,
        )
        if running.step.present == running.step.trainable:
            ended.clear()
            return
        pairs = list(zip(running.leaves, running.norms[-1], strict=True))
        for kind, patience, leaves in (
            ("no gradient", _MISSING_FOR, [leaf for leaf, norm in pairs if not norm]),
            ("zero gradient", _ZERO_FOR, [leaf for leaf, norm in pairs if norm == 0]),
        ):
            over = [leaf for leaf in leaves if leaf.nonzero_gradients.has_ended(number, patience)]
            if new := [leaf for leaf in over if not leaf.bit & ended.get(kind, 0)]:
                self._requests.add(kind, max(leaf.nonzero_gradients.last for leaf in new) + 1)
            ended[kind] = bits(over)
        # Each set of places is a kind of its own, so many like models don't use up its turns.
        never = [n for n, (leaf, _) in enumerate(pairs) if not leaf.nonzero_gradients.last]
        if never and record.calls == _MISSING_FOR and not record.earlier_calls:
            self._requests.add(f"no gradient for {never}", number - _MISSING_FOR)

    def stepped(self, running: RunningStep) -> None:
        """Is the optimizer new, or are its parameters?"""
        record, leaves, last = running.record, running.leaves, self._last_of(running.record)
        before, last.parameters = last.parameters, (record.holds, running.step.trainable)
        if before != last.parameters and (before or not record.earlier_calls):
            self._requests.add("parameters", running.step.number)
        turn = record.calls % max(len(leaves), 1)  # all are looked at in turn
        last.applied = self._gradients_of([*leaves[:1], *leaves[-1:], *leaves[turn : turn + 1]])

    def before_backward(self, shape: Shape, step: int) -> None:
        """Is a gradient that a step has applied still there, about to be added to?"""
        for last in self._last.values():
            if reached := [leaf for leaf, _, _ in last.applied if shape.reached & leaf.bit]:
                uncleared = bits(g[0] for g in self._gradients_of(reached) if g in last.applied)
                if uncleared & ~last.uncleared:
                    self._requests.add("uncleared", step)
                last.uncleared, last.applied = last.uncleared & ~bits(reached) | uncleared, []

    def _gradients_of(self, leaves: list[Leaf]) -> list[tuple[Leaf, int, int]]:
        pairs = zip(leaves, self._context.recorder.gradients.grads(leaves), strict=True)
        return [(leaf, id(g), private.version(g)) for leaf, g in pairs if g is not None]
