"""Looks at what each loss function is given, and at whether a loss is computed anew."""

from __future__ import annotations

from collections import deque
from functools import partial
from typing import Any, NamedTuple

import torch

from gradproof._torch import private
from gradproof._torch.graph import root_nodes
from gradproof.capture.check import BackwardCall, Check, Operation
from gradproof.capture.hooks.context import Context
from gradproof.checks.learning import loss_numbers
from gradproof.checks.learning.loss_numbers import LOSSES, RANGES, Numbers, Targets
from gradproof.checks.learning.records import FIRST_STEPS, LossLine, LossLines, StaleLosses
from gradproof.checks.learning.tensors import readable
from gradproof.source.sites import Site
from gradproof.trace import optable
from gradproof.trace.records import Value

_KEEPS_VALUES = optable.RESHAPES | {"getitem", "dropout", "index_select", "masked_select"}
_LINEAR = optable.SUMS | optable.SCALINGS | optable.CASTS
_SOFTMAXES = frozenset({"softmax", "log_softmax"})
_MOST_CALLS = 8  # of one line, between two backward passes
_MOST_NODES = 32  # between a loss and the stale output that it is computed from


class _Call(NamedTuple):
    """A call that waits to be backpropagated."""

    line: LossLine
    result: Value
    numbers: Numbers
    is_log_target: bool
    is_other_axis: bool


class LossArguments(Check):
    """Measures the calls of PyTorch's loss functions, and keeps those that a backward reaches."""

    subject = "what the loss is given"
    operations = LOSSES | set(RANGES)

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._lines: dict[Site, tuple[LossLine, Targets]] = {}
        self._waiting: deque[_Call] = deque(maxlen=8 * _MOST_CALLS)
        self._calls: dict[Site, int] = {}
        self._axis_sizes: dict[Site, int] = {}  # along which each line's softmax ran
        self._in_container: dict[Site, bool] = {}

    def operation(self, call: Operation) -> None:
        trace, result = self.trace, self.value_of(call.result)
        if result is None or not result.in_graph or trace.step - trace.first_step > 3 * FIRST_STEPS:
            return
        if call.op.name in LOSSES:
            self._loss(call, result)
            return
        if result.site not in self._in_container:
            whole = self.context.recorder.sites.deep(call.frame)
            self._in_container[result.site] = whole.within("nn/modules/container.py")
        if call.op.name in _SOFTMAXES and call.result.dim():
            axis = call.args[1] if len(call.args) > 1 else call.kwargs.get("dim")
            self._axis_sizes[result.site] = call.result.shape[axis] if type(axis) is int else 0

    def _loss(self, call: Operation, result: Value) -> None:
        site = result.site
        self._calls[site] = self._calls.get(site, 0) + 1
        if self._calls[site] > _MOST_CALLS or len(call.args) < 2:
            return
        prediction, target = readable(call.args[0]), readable(call.args[1])
        source = self.value_of(call.args[0])
        if prediction is None or target is None or source is None or not prediction.dim():
            return
        if site not in self._lines:
            new = LossLine(site, call.op.name, self.trace.step)
            self._lines[site] = new, Targets(torch.empty(0))
        line, targets = self._lines[site]
        producer = _behind(source, _KEEPS_VALUES)
        line.producer = producer.op if producer.in_graph else ""
        line.produced_at = None if self._in_container.get(producer.site, True) else producer.site
        line.source = producer.site
        line.is_reduced = call.result.dim() == 0
        line.classes = prediction.shape[-1 if line.function == "kl_div" else 1 % prediction.dim()]
        softmax = _behind(source, _KEEPS_VALUES | {"log"})
        size = self._axis_sizes.get(softmax.site) if softmax.op in _SOFTMAXES else None
        # A slice of the classes has fewer of them too, but then no other axis has that size.
        is_other_axis = size != line.classes and size in prediction.shape
        is_other_axis &= line.function != "kl_div" or prediction.dim() == 2
        numbers = loss_numbers.measure(call, prediction, target, line.producer, targets)
        is_log_target = bool(call.kwargs.get("log_target"))
        self._waiting.append(_Call(line, result, numbers, is_log_target, is_other_axis))

    def after_backward(self, call: BackwardCall) -> None:
        self._calls.clear()
        for _ in range(len(self._waiting)):
            each = self._waiting.popleft()
            if each.result.first_backward:
                each.line.leaves |= each.result.leaves
                roots = call.backward.roots if call.backward else []
                each.line.is_whole_loss |= any(_is_summand(each.result, root) for root in roots)
                self.later(partial(self._note, each, call.step), list(each.numbers.values()))
            elif call.backward is not None:
                self._waiting.append(each)

    def _note(self, call: _Call, step: int, values: list[float]) -> None:
        line = self.trace.run_records[LossLines].setdefault(call.line.site, call.line)
        line.numbers = numbers = dict(zip(call.numbers, values, strict=True))
        line.calls += 1
        line.misuses.update(
            loss_numbers.misuses(
                line.function, line.producer, numbers, call.is_log_target, call.is_other_axis
            )
        )
        if "labels" in numbers:
            line.labels += numbers["labels"]
            line.trained_labels += numbers["trained"]
        if step in line.values or len(line.values) < FIRST_STEPS:
            line.values.setdefault(step, []).append(numbers["value"])


def _is_summand(value: Value, total: Value) -> bool:
    parts = [total]
    for part in parts:
        if part.scalar and part.op in _LINEAR and len(parts) < _MOST_NODES:
            parts += part.inputs
    return value in parts


def _behind(value: Value, passes: frozenset[str]) -> Value:
    """The first value behind this one that was not made by one of these operations."""
    while value.op in passes and value.inputs and value.inputs[0].in_graph:
        value = value.inputs[0]
    return value


class StaleGraphs(Check):
    """Notices a backward pass in which no weight has been used since two updates ago."""

    subject = "whether the loss is computed anew"
    rules = ("stale-loss",)

    def before_backward(self, call: BackwardCall) -> None:
        if call.backward is None or not call.accumulates:
            return
        oldest = _ages(root_nodes(call.outputs), call.step)
        if oldest is not None and oldest <= call.step - 2 and self.trace.rounds:
            leaves = call.backward.roots[0].leaves if call.backward.roots else 0
            self.trace.run_records[StaleLosses].setdefault(call.site, (oldest + 1, leaves))


def _ages(roots: list[Any], step: int) -> int | None:
    """The latest step that had first backpropagated a weight's use; None in a large graph."""
    nodes, ages = list(roots), []
    for node in nodes:
        age = node.metadata.setdefault(StaleGraphs, step)
        behind = [each for each, _ in node.next_functions if each is not None]
        if age < step:
            ages.append(age)
        elif len(nodes) > _MOST_NODES or any(map(_is_weight, behind)):
            return None
        else:
            nodes += [each for each in behind if each not in nodes]
    return max(ages, default=None)


def _is_weight(node: Any) -> bool:
    """Autocast keeps its cast of a weight from step to step."""
    is_cast = type(node).__name__ == private.CAST_NODE
    return private.leaf_of(node.next_functions[0][0] if is_cast else node) is not None
