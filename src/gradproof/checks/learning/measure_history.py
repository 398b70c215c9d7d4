"""Logs the loss and the learning rate of every step, and which lines set the schedule."""

from __future__ import annotations

import math
import statistics
from collections.abc import Iterable
from functools import partial
from types import FrameType
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from gradproof._torch import stats
from gradproof.capture.check import BackwardCall, Check, Hook
from gradproof.capture.hooks.context import Context
from gradproof.capture.hooks.stand_ins import noting
from gradproof.capture.state.steps import RunningStep
from gradproof.checks.learning.records import FIRST_STEPS, Histories, History, Point, Schedule
from gradproof.checks.learning.tensors import readable, rms
from gradproof.source.sites import Instruction

_MOST_HISTORIES = 8
_SAMPLED_WEIGHTS = 4


class LossAndRate(Check):
    """A step's loss is the sum of what was backpropagated since the step before."""

    subject = "the loss and the learning rate"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._histories = self.trace.run_records[Histories]
        self._by_optimizer: WeakKeyDictionary[Any, History] = WeakKeyDictionary()
        self._schedules: WeakKeyDictionary[Any, tuple[Schedule, int]] = WeakKeyDictionary()
        self._by_hand = History(None)
        self._scaled: tuple[int, Any] = 0, None  # a GradScaler's result and input
        self._has_read_gradients = False  # further passes in this step are a line search's
        self._loss = math.nan
        self._passes: list[Instruction] = []  # the lines whose losses are in that sum
        self._is_applied = True  # the next pass begins a new sum
        self._samples: list[tuple[torch.Tensor, torch.Tensor]] = []  # weights before the step

    def patches(self) -> Iterable[Hook]:
        # Wrapping a scheduler's `step` would move its warnings away from the user's line.
        yield noting(self, LRScheduler, "__setattr__", LossAndRate._set_on_scheduler)
        yield noting(self, torch.amp.GradScaler, "scale", LossAndRate._was_scaled)

    def _set_on_scheduler(
        self, frame: FrameType, _: None, scheduler: Any, name: str, value: Any
    ) -> None:
        sites = self.context.recorder.sites
        if name == "optimizer" and isinstance(value, torch.optim.Optimizer):
            schedule = Schedule(type(scheduler).__name__, sites.deep(frame))
            schedule.follows_metric = isinstance(scheduler, ReduceLROnPlateau)
            self._schedules[value] = schedule, self.trace.last_step
        elif name == "last_epoch" and (owner := vars(scheduler).get("optimizer")) is not None:
            if owner not in self._schedules:
                return
            found, made_at = self._schedules[owner]
            if found.stepped is None and self.trace.last_step > made_at:
                found.stepped = sites.deep(frame)

    def _was_scaled(self, frame: FrameType, result: Any, scaler: Any, outputs: Any) -> None:
        if isinstance(outputs, torch.Tensor):
            self._scaled = id(result), stats.number(outputs)

    def before_backward(self, call: BackwardCall) -> None:
        (scaled, unscaled), self._scaled = self._scaled, (0, None)
        if not call.accumulates or (self._has_read_gradients and self.trace.running_step):
            return
        losses = [unscaled] if list(map(id, call.outputs)) == [scaled] else call.losses
        self.later(partial(self._add_loss, call.site.instruction), losses)
        if not self.trace.optimizers:
            self.later(partial(self._add_point, self._by_hand, call.step), [])

    def _add_loss(self, line: Instruction, losses: list[float | None]) -> None:
        known = [loss for loss in losses if loss is not None]
        if known:
            self._loss = sum(known, 0.0 if self._is_applied else self._loss)
            self._passes = [line] if self._is_applied else [*dict.fromkeys([*self._passes, line])]
            self._is_applied = False

    def before_step(self, step: RunningStep) -> None:
        self._has_read_gradients = True
        history = self._history_of(step)
        if step.step.skipped or step.record.in_backward:
            return
        if step.record.calls + step.record.earlier_calls <= FIRST_STEPS + step.record.skips:
            self._sample_weights(step.optimizer, history)
        # Only a loss that has doubled its record costs a look at the gradients.
        if len(history.gradients) < len(history.highs) or _is_high(history, self._loss):
            gradients = [p.grad for group in step.optimizer.param_groups for p in group["params"]]
            self.later(partial(_add_gradient, history), stats.norms(gradients))

    def after_step(self, step: RunningStep) -> None:
        self._has_read_gradients = False
        samples, self._samples = self._samples, []
        history = self._history_of(step)
        if step.step.skipped:
            self.later(partial(setattr, self, "_is_applied", True))
            return
        if samples:
            changes = [rms(_sample(weight) - before) / rms(before) for weight, before in samples]
            self.later(partial(_add_update, history), changes)
        if found := self._schedules.get(step.optimizer):
            history.schedule = found[0]
        rates = [group.get("lr") for group in step.optimizer.param_groups]
        rates = [rate.reshape(()) if isinstance(rate, torch.Tensor) else rate for rate in rates]
        self.later(partial(self._add_point, history, step.step.number), rates)

    def _history_of(self, step: RunningStep) -> History:
        history = self._by_optimizer.get(step.optimizer)
        if history is None and step.record.replaces:  # those of a few steps each make one curve
            alike = (
                h for h in self._histories if h.optimizer and h.optimizer.made is step.record.made
            )
            history = next(
                (
                    h
                    for h in alike
                    if h.optimizer and h.optimizer.calls + h.optimizer.earlier_calls < FIRST_STEPS
                ),
                None,
            )
            self._by_optimizer.update({step.optimizer: history} if history else {})
        if history is None:
            groups = step.optimizer.param_groups
            momenta = [group.get("momentum") for group in groups if not group.get("dampening")]
            history = self._by_optimizer[step.optimizer] = History(
                step.record,
                momentum=max((m for m in momenta if isinstance(m, int | float)), default=0.0),
                maximizes=any(group.get("maximize") for group in groups),
            )
        return history

    def _add_point(self, history: History, step: int, rates: list[Any]) -> None:
        if not history.count:
            self._histories.append(history)
            if len(self._histories) > _MOST_HISTORIES:
                del self._histories[_MOST_HISTORIES // 2]
        known = [abs(float(rate)) for rate in rates if isinstance(rate, int | float)]
        point, self._is_applied = Point(step, self._loss, max(known, default=None)), True
        is_high = _is_high(history, point.loss)
        if is_high:
            added = [line for line in self._passes if line not in history.passes]
            is_jump = history.highs and abs(point.loss) >= 10 * abs(history.highs[-1].loss)
            if is_jump and 0 < len(added) < len(self._passes):
                history.added_pass = added[0]
            history.highs.append(point)
        history.passes = self._passes
        history.add(point)
        has_stayed_dead = history.dead_steps > 4 and history.dead_steps.bit_count() == 1
        if has_stayed_dead or (is_high and abs(point.loss / history.highs[0].loss) >= 100):
            self.context.needs_analysis = True

    def _sample_weights(self, optimizer: torch.optim.Optimizer, history: History) -> None:
        """Keep some elements of a few matrices, spread over the model."""
        matrices = [
            (parameter, group)
            for group in optimizer.param_groups
            for parameter in group["params"]
            if parameter.grad is not None and parameter.dim() > 1
        ]
        spread = matrices[:: len(matrices) // _SAMPLED_WEIGHTS + 1]
        chosen = [(p, group) for p, group in spread if readable(p) is not None]
        self._samples = [(weight, _sample(weight)) for weight, _ in chosen]
        if not history.count:
            ratios = [
                group["weight_decay"] * rms(_sample(weight)) / rms(_sample(weight.grad))
                for weight, group in chosen
                if _adds_decay_to_gradient(optimizer, group) and readable(weight.grad) is not None
            ]
            self.later(partial(_note_decay, history), ratios)


def _is_high(history: History, loss: float) -> bool:
    size, highs = abs(loss), history.highs
    return 0 < size < math.inf and (not highs or size >= 2 * abs(highs[-1].loss))


def _sample(tensor: torch.Tensor) -> torch.Tensor:
    some = stats.sample(tensor)
    return torch.zeros(1) if some is None else some.float()


def _adds_decay_to_gradient(optimizer: torch.optim.Optimizer, group: dict[str, Any]) -> bool:
    is_coupled = type(optimizer) in (torch.optim.SGD, torch.optim.Adam, torch.optim.RMSprop)
    return is_coupled and bool(group["weight_decay"]) and not group.get("decoupled_weight_decay")


def _add_gradient(history: History, norms: list[float | None]) -> None:
    history.gradients.append(math.hypot(*(norm for norm in norms if norm and norm > 0)))


def _add_update(history: History, changes: list[float]) -> None:
    if known := list(filter(math.isfinite, changes)):  # a weight that starts at 0 has no ratio
        history.updates.append(statistics.median(known))


def _note_decay(history: History, ratios: list[float]) -> None:
    if known := list(filter(math.isfinite, ratios)):
        history.decay_over_gradient = statistics.median(known)
