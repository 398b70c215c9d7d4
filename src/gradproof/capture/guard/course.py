"""Now and then, measures how large each weight's gradient is, and how far a step moves it."""

from __future__ import annotations

import weakref
from collections.abc import MutableMapping
from functools import partial

import torch

from gradproof._torch import stats
from gradproof.capture.forward.recorder import Recorder
from gradproof.capture.guard.requests import RecordingRequests
from gradproof.capture.state.steps import RunningStep
from gradproof.trace.ledger import Norms
from gradproof.trace.training import Leaf, Optimizer, Sizes, Step

_MOST_POINTS = 128
_FIRST_STRIDE = 16  # steps
_LONGEST_GAP = 64  # steps between two looks at whether the weights move


class CourseLog:
    """Fills `trace.course`. When that is full, every other point goes, and the stride doubles."""

    def __init__(self, recorder: Recorder, requests: RecordingRequests) -> None:
        self._recorder, self._requests = recorder, requests
        self._stride = _FIRST_STRIDE
        self._due: MutableMapping[Optimizer, int] = weakref.WeakKeyDictionary()
        self._before: tuple[RunningStep, list[torch.Tensor | None], Norms] | None = None
        self._still: set[Leaf] = set()

    def before_update(self, running: RunningStep) -> None:
        number, gap = running.step.number, min(self._stride, _LONGEST_GAP)
        if number >= self._due.get(running.record, 0):
            self._due[running.record] = number + gap - (number - 1) % gap
            norms = stats.norms(self._recorder.gradients.grads(running.leaves))
            self._before = running, self._samples(running.leaves), norms

    def after_update(self, running: RunningStep) -> None:
        if self._before is None or self._before[0] is not running:
            return
        (_, before, gradients), self._before = self._before, None
        changes = [
            None if old is None or new is None or old.shape != new.shape else new.sub_(old)
            for old, new in zip(before, self._samples(running.leaves), strict=True)
        ]
        scale = vars(running.optimizer).get("grad_scale")  # a fused optimizer unscales by itself
        scales = [scale.reshape(())] if type(scale) is torch.Tensor else [1.0]
        enter = partial(self._enter, running.record, running.step, running.leaves)
        self._recorder.readings.later(
            enter, gradients, stats.norms(changes), stats.norms(before), scales
        )

    def _samples(self, leaves: list[Leaf]) -> list[torch.Tensor | None]:
        tensors = map(self._recorder.registry.tensor_of, leaves)
        return [stats.sample(t) if t is not None and t.requires_grad else None for t in tensors]

    def _enter(self, optimizer: Optimizer, step: Step, leaves: list[Leaf], *numbers: Norms) -> None:
        if step.skipped:
            return
        *norms, (scale,) = numbers
        sizes = {
            leaf: Sizes(gradient and gradient / (scale or 1.0), change, weight)
            for leaf, gradient, change, weight in zip(leaves, *norms, strict=True)
            if leaf.trainable
        }
        for leaf, each in sizes.items():
            leaf.has_moved |= bool(each.change)
        still = {leaf for leaf, each in sizes.items() if each.gradient and each.change == 0}
        if still - self._still and not optimizer.zero_rate_since:
            self._requests.add("still weights", step.number)
        self._still |= still
        self._add(step.number, sizes)

    def _add(self, number: int, sizes: dict[Leaf, Sizes]) -> None:
        course = self._recorder.trace.course
        point = course.setdefault(number - (number - 1) % self._stride, {})
        point.update(sizes | point)
        if len(course) > _MOST_POINTS:
            self._stride *= 2
            for dropped in [each for each in course if (each - 1) % self._stride]:
                del course[dropped]
