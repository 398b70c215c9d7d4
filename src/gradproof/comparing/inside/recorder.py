"""Divides one process's training into steps, and writes each step's readings to disk."""

from __future__ import annotations

import os
import random
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor
from torch.optim import Optimizer

from gradproof._torch import private
from gradproof.comparing.inside import sketches
from gradproof.comparing.inside.dropout import WithoutDropout
from gradproof.comparing.inside.hooks import Hooks, add_mode
from gradproof.comparing.inside.matching import Own
from gradproof.comparing.inside.readings import Following, Leading
from gradproof.comparing.inside.tensors import Holdings
from gradproof.comparing.inside.tracer import Tracer
from gradproof.comparing.records import RankFolder, Setting, Sketch, Step, store
from gradproof.comparing.task import Task
from gradproof.runner.exchange import Listener, Record
from gradproof.runner.placement import Placement

# These choose a kernel, or are a scheduler's notes.
_NOT_SETTINGS = "params param_names foreach fused capturable differentiable initial_lr".split()


class Recorder:
    """A step ends when a weight is about to be updated a second time.

    So it may have several backward passes and several optimizers. What an update leaves behind is
    read at the next forward pass, by when the program has also updated its averaged copies.
    """

    def __init__(self, task: Task, steps: int, record: Record, listener: Listener) -> None:
        self._task, self._last, self._record, self._listener = task, steps, record, listener
        self._holdings = Holdings()
        self._number = self._first = RankFolder(task.folder, 0).count()  # of earlier processes
        self._step: Leading | Following | None = None
        self._facts = Step()
        self._updated: dict[int, Tensor] = {}  # in this step, by id
        self._updated_before: dict[int, Tensor] = {}  # in the step before
        self._unread: set[int] = set()  # updated since the last forward pass
        self._optimizers: WeakSet[Optimizer] = WeakSet()
        self._nudged: dict[int, Tensor] = {}
        self._is_ready_for_forward = False
        self._earlier: dict[str, Sketch] = {}  # what is not trained, as it was before this step
        self._latest: dict[str, Sketch] = {}

        self._removal = ExitStack()
        if task.without_dropout:
            add_mode(WithoutDropout(), self._removal)
        self._hooks = Hooks(self, self._removal)
        self._tracer = Tracer(self._removal) if task.traces else None
        self._trace_if_due()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._leave_fork)

    def _leave_fork(self) -> None:
        self._removal.close()
        random.seed(0)  # Python has just seeded it from the clock

    @contextmanager
    def _own_work(self) -> Iterator[None]:
        """Hidden from the program. An error here is ours, and must not look like the program's."""
        try:
            with private.unobserved():
                yield
        except Exception as error:
            self._record.result = error if isinstance(error, OSError) else traceback.format_exc()
            self._listener.has_seen_enough()

    def forward(self, has_gradient: bool) -> None:
        if self._unread:
            with self._own_work():
                is_last = self._read_results()
            if is_last:
                self._listener.has_seen_enough()
        if has_gradient and not self._is_ready_for_forward:
            self._is_ready_for_forward = True
            with self._own_work():
                self._prepare_forward()

    def _prepare_forward(self) -> None:
        if self._step is None and self._task.leader is None:
            start = Leading(0, None).end(self._holdings.named([]))
            self._latest = {reading.name: reading.after for reading in start.readings}
        if self._task.nudge:
            for weight in self._holdings.named(list(self._updated.values())).values():
                if weight.requires_grad and weight.is_leaf and id(weight) not in self._nudged:
                    if not torch.nn.parameter.is_lazy(weight):
                        sketches.nudge(weight, self._task.nudge)
                        self._nudged[id(weight)] = weight

    def update(self, weights: list[Tensor], optimizer: Optimizer | None) -> None:
        with self._own_work():
            weights = [weight for weight in weights if id(weight) not in self._unread]
            owns = [own for weight in weights if (own := _own(weight, optimizer))]
            if not owns:
                return
            is_resumed = self._takes_over(weights, optimizer)
            is_new_step = is_resumed or any(id(weight) in self._updated for weight in weights)
        if is_new_step or self._step is None:
            if self._step is not None and self._number >= self._last:
                self._listener.has_seen_enough()
            self._begin_step(is_resumed)
        with self._own_work():
            assert self._step is not None
            for own in owns:
                if self._nudged.pop(id(own.tensor), None) is not None:
                    sketches.nudge(own.tensor, self._task.nudge, undo=True)
                self._updated[id(own.tensor)] = own.tensor
                self._unread.add(id(own.tensor))
            self._step.begin(owns, _settings(optimizer))

    def _takes_over(self, weights: list[Tensor], optimizer: Optimizer | None) -> bool:
        """Is this a new optimizer for the model, or for one like it, as after a resume?"""
        if optimizer is None or optimizer in self._optimizers:
            return False
        self._optimizers.add(optimizer)
        shapes = {weight.shape for weight in self._updated.values()}
        return self._number > self._first + 1 and shapes >= {weight.shape for weight in weights}

    def _begin_step(self, is_resumed: bool) -> None:
        task, rank = self._task, Placement.of_this_process().rank or 0
        self._number += 1
        self._folder = RankFolder(task.folder, rank)
        with self._own_work():
            self._folder.path.mkdir(parents=True, exist_ok=True)
            if task.leader is None:
                self._step = Leading(self._number, self._folder if task.keeps_gradients else None)
            else:
                leader = RankFolder(task.leader, rank)
                leader = leader if leader.path.exists() else RankFolder(task.leader, 0)
                self._step = Following(self._number, leader, task.nudge)
            is_resumed |= self._number == self._first + 1 > 1
            seed = torch.initial_seed()
            self._facts = Step(seed=seed, is_resumed=is_resumed)
        self._updated_before, self._updated, self._earlier = self._updated, {}, self._latest
        self._trace_if_due()
        self._listener.progressed(f"step {self._number} of {self._last}")

    def _trace_if_due(self) -> None:
        """From the update before the last step on, since the last step's data is loaded then."""
        if self._tracer is not None and self._number >= self._last - 1:
            self._tracer.is_on = True

    def _read_results(self, has_ended: bool = False) -> bool:
        """Returns whether the run has done all that it was to do."""
        assert self._step is not None
        self._unread.clear()
        self._is_ready_for_forward = False
        named = self._holdings.named(list(self._updated.values()), has_ended)
        step = self._step.end(named)
        for reading in step.readings:
            if not reading.is_trained:
                reading.before = self._earlier.get(reading.name, reading.before)
        self._latest = {reading.name: reading.after for reading in step.readings}
        facts = replace(self._facts, readings=step.readings, extra=step.extra)
        facts.epsilon, masks = self._hooks.epsilon, self._hooks.dropouts
        facts.dropout_rates, facts.dropout_shapes = (
            sorted({p for p, _ in masks}),
            hash(tuple(masks)),
        )
        masks.clear()
        store(self._folder.step(self._number), facts)
        if self._tracer is not None and self._number == self._last:
            store(self._folder.trace, self._tracer.trace(named))
        if self._number == 1 and isinstance(self._step, Following):
            self._last = 1 if self._step.has_other_weights else self._last
        return self._number >= self._last and 0 < len(self._updated_before) <= len(self._updated)

    def finish(self, error: BaseException | None, is_abrupt: bool, is_alone: bool) -> None:
        if self._unread and not is_abrupt:
            with self._own_work():
                self._read_results(has_ended=True)


def _own(weight: Tensor, optimizer: Optimizer | None) -> Own | None:
    values, gradient = sketches.numbers(weight), sketches.numbers(weight.grad)
    # A fused optimizer undoes a GradScaler's factor itself.
    scale = getattr(optimizer, "grad_scale", None)
    if values is None or gradient is None or scale is None:
        return None if values is None else Own(weight, values, gradient)
    return Own(weight, values, gradient / scale, float(scale))


def _settings(optimizer: Optimizer | None) -> dict[int, list[Setting]]:
    """By the id of each weight."""
    found = {}
    for group in optimizer.param_groups if optimizer else []:
        settings = [Setting("the optimizer", type(optimizer).__name__)]
        settings += [Setting(k, _text(v)) for k, v in group.items() if k not in _NOT_SETTINGS]
        found.update(dict.fromkeys(map(id, group["params"]), settings))
    return found


def _text(value: Any) -> str:
    if isinstance(value, tuple | list):
        return f"({', '.join(map(_text, value))})"
    if (
        type(value) in (int, float)
        or isinstance(value, Tensor | float)
        and not getattr(value, "ndim", 0)
    ):
        return f"{float(value):.6g}"
    return str(value) if isinstance(value, str | bool | None) else type(value).__name__
