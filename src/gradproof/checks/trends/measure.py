"""Now and then, measures how large each weight's gradient is, and how far a step moves it."""

from __future__ import annotations

import weakref
from collections.abc import MutableMapping
from functools import partial

import torch

from gradproof._torch import stats
from gradproof.capture.check import Check
from gradproof.capture.hooks.context import Context
from gradproof.capture.state.steps import RunningStep
from gradproof.checks.trends.records import Samples, Sizes
from gradproof.trace.ledger import Norms
from gradproof.trace.training import Leaf, Optimizer

_MOST_POINTS = 128
_FIRST_STRIDE = 16  # steps
_LONGEST_GAP = 64  # steps between two looks at whether the weights move


class SizesOverTime(Check):
    """Fills `Samples`. When that is full, every other point goes, and the stride doubles."""

    subject = "the sizes of gradients and updates over the run"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._stride = _FIRST_STRIDE
        self._due: MutableMapping[Optimizer, int] = weakref.WeakKeyDictionary()
        self._before: tuple[RunningStep, list[torch.Tensor | None]] | None = None
        self._still: set[Leaf] = set()

    def is_wanted(self) -> bool:
        return self.context.options.guard

    def before_step(self, step: RunningStep) -> None:
        number, gap = step.step.number, min(self._stride, _LONGEST_GAP)
        if number >= self._due.get(step.record, 0):
            self._due[step.record] = number + gap - (number - 1) % gap
            self._before = step, self._samples(step.leaves)

    def after_step(self, step: RunningStep) -> None:
        if self._before is None or self._before[0] is not step:
            return
        (_, before), self._before = self._before, None
        changes = [
            None if old is None or new is None or old.shape != new.shape else new.sub_(old)
            for old, new in zip(before, self._samples(step.leaves), strict=True)
        ]
        self.later(partial(self._enter, step), stats.norms(changes), stats.norms(before))

    def _samples(self, leaves: list[Leaf]) -> list[torch.Tensor | None]:
        tensors = map(self.context.recorder.registry.tensor_of, leaves)
        return [stats.sample(t) if t is not None and t.requires_grad else None for t in tensors]

    def _enter(self, running: RunningStep, changes: Norms, weights: Norms) -> None:
        if (step := running.step).skipped:
            return
        rows = zip(running.leaves, running.norms[0], changes, weights, strict=True)
        sizes = {leaf: Sizes(*norms) for leaf, *norms in rows if leaf.trainable}
        for leaf, each in sizes.items():
            leaf.has_moved |= bool(each.change)
        still = {leaf for leaf, each in sizes.items() if each.gradient and each.change == 0}
        if still - self._still and not running.record.zero_rate_since:
            self.context.requests.add("still weights", step.number)
        self._still |= still
        self._add(step.number, sizes)

    def _add(self, number: int, sizes: dict[Leaf, Sizes]) -> None:
        course = self.trace.run_records[Samples]
        point = course.setdefault(number - (number - 1) % self._stride, {})
        point.update(sizes | point)
        if len(course) > _MOST_POINTS:
            self._stride *= 2
            for dropped in [each for each in course if (each - 1) % self._stride]:
                del course[dropped]


CHECKS = [SizesOverTime]
