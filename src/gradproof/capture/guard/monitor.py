"""The check that a guard adds: it stands in for the recorder between recorded steps."""

from __future__ import annotations

import sys
from collections.abc import Callable
from traceback import walk_tb
from typing import Any
from weakref import WeakKeyDictionary

import torch

from gradproof._torch import private, readings, stats
from gradproof._torch.graph import grad_fn, root_nodes
from gradproof.capture.check import BackwardCall, Check
from gradproof.capture.guard.evidence import Evidence
from gradproof.capture.guard.labels import Labels
from gradproof.capture.guard.nan_log import NanLog
from gradproof.capture.guard.shapes import Shape, Shapes
from gradproof.capture.guard.step_changes import StepChanges
from gradproof.capture.hooks.context import Context
from gradproof.capture.state.steps import RunningStep
from gradproof.source.frames import frames, variables
from gradproof.source.sites import Site
from gradproof.trace.records import Backward, leaves_of

WINDOW = 5  # steps that are recorded after a change


class Monitor(Check):
    """It learns from recorded passes, and keeps of the others what would explain a failure."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.shapes = Shapes(context.recorder.registry)
        self.labels = Labels(context.recorder.registry)
        self.nans = NanLog(context.recorder, self.labels)
        self._steps = StepChanges(context)
        self._running: WeakKeyDictionary[BackwardCall, Evidence] = WeakKeyDictionary()
        self._is_prompt = True  # the latest loss could be read without waiting for a device
        # Autograd's count of nodes when a pass last freed a graph, and the line of that pass.
        self._freed: tuple[int, Site | None] = 0, None

    def safely(self, action: Callable[..., Any], *args: object) -> Any:
        """Without this check nothing is guarded, so its failure ends the watch."""
        return self.context.safely(action, *args)

    def before_backward(self, call: BackwardCall) -> None:
        roots = root_nodes(call.outputs)
        if call.backward is not None:
            self._learn(roots, call.site)
            return
        nans, self._is_prompt = self.nans, all(map(readings.is_prompt, call.outputs))
        may_read = self._is_prompt or self.context.before_update is not None
        graph = self.shapes.recognise(roots, call.site, with_entrances=not may_read)
        nans.before_backward()
        losses, is_lost = call.losses, False
        if may_read and not nans.spoiled:
            losses = readings.now(losses)
            is_lost = stats.is_lost(losses, call.accumulates)
        if is_lost:
            nans.weigh_all()
            graph = self.shapes.walk(roots, call.site)
        call.step = self.trace.step_of(graph.shape.reached)
        self._notice(graph.shape, call.step)
        if call.accumulates:
            self._steps.before_backward(graph.shape, call.step)
        self._running[call] = evidence = Evidence(graph, losses, call.accumulates, call.step)
        if not (nans.spoiled or private.is_being_traced()):
            if is_lost:
                evidence.search(graph)
            elif not may_read:
                evidence.take_precautions(graph)
            evidence.attach(graph, call.hooks)

    def after_backward(self, call: BackwardCall) -> None:
        if (evidence := self._running.pop(call, None)) is not None:
            if not call.keeps_graph:
                self._freed = private.next_sequence_number(), call.site
            self.nans.after_backward(evidence)

    def backward_failed(self, call: BackwardCall, error: BaseException) -> None:
        """Give the call the values that recording would have given it."""
        if self._running.pop(call, None) is None:
            return
        graph = self.shapes.walk(root_nodes(call.outputs), call.site)
        call.backward, values, _ = self.labels.reconstruct(graph.shape)
        call.backward.step = self.trace.step
        call.owners = dict(zip(graph.nodes.values(), values, strict=True))
        number, site = self._freed
        inner = (node for node in call.owners if node.next_functions)
        old = [call.owners[node] for node in inner if private.sequence_number(node) < number]
        if old and site is not None:
            freed_at = max(value.serial for value in old) + 1
            earlier = Backward(freed_at, site, [], [], True, frozenset(), used=leaves_of(old))
            for value in old:
                value.freed_by = (freed_at, earlier)

    def gradients_measured(self, step: RunningStep) -> None:
        if not step.is_recorded:
            self._steps.measured(step)
            self.nans.before_update(step.record, step.step)

    def after_step(self, step: RunningStep) -> None:
        if not step.is_recorded:
            self._steps.stepped(step)
            if not self._is_prompt:  # by the time that a NaN is known, it has spread
                self.nans.weigh(step.leaves)

    def start_afresh(self) -> None:
        self.nans.start_afresh()
        self.shapes.doubt()
        self.labels.unlocated = []

    def last_look(self, error: BaseException | None) -> None:
        """The program is over. Its last step may have made a NaN, or it may have left for one."""
        self.nans.weigh_all()
        number, site = self._freed
        if site is not None and not self.nans.spoiled:
            for loss in _unused_losses(error, number):
                if self._explain(loss, site):
                    break

    def _explain(self, loss: torch.Tensor, site: Site) -> bool:
        """Enter a NaN loss that was never backpropagated, unless it is no part of training."""
        with readings.waits_allowed():
            losses = readings.now([stats.number(loss)])
            if not stats.is_lost(losses, accumulates=False):
                return False
            graph = self.shapes.walk([loss.grad_fn], site)
            if not graph.shape.parts <= self.labels.parts:
                return False
            evidence = Evidence(graph, losses, True, self.trace.step)
            evidence.search(graph)
            found = evidence.locate(self.labels, 0)
        found.backward.values[0].first_backward = 0
        self.trace.non_finite = {site: found}
        return True

    def _learn(self, roots: list[Any], site: Site) -> None:
        graph = self.shapes.walk(roots, site)
        if graph.shape.first_seen and not graph.shape.parts <= self.labels.parts:
            self.trace.met_before[self.trace.step_of(graph.shape.reached)] = graph.shape.first_seen
        self.labels.learn(graph)

    def _notice(self, shape: Shape, step: int) -> None:
        """Request recording for a new graph. If it is periodic, start just before it is due."""
        if shape.times_learnt:
            return
        requests, gap = self.context.requests, step - shape.last_seen if shape.last_seen else 0
        shape.first_seen, shape.last_seen = shape.first_seen or step, step
        if shape.parts <= self.labels.parts:
            requests.add("shape", step)
        elif gap > WINDOW:
            requests.add("recurring graph", shape.first_seen, due=step + gap - 1)
        else:
            requests.add("operations", shape.first_seen)


def _unused_losses(error: BaseException | None, since: int) -> list[torch.Tensor]:
    """The single numbers that the program holds, with graphs newer than `since`, newest first."""
    raised_in = walk_tb(error.__traceback__) if error else ()
    stack = [*frames(sys._getframe()), *(frame for frame, _ in raised_in)]
    losses = {
        private.sequence_number(item.grad_fn): item
        for scope in (*map(variables, stack), vars(sys.modules["__main__"]).copy())
        for item in scope.values()
        if type(item) is torch.Tensor and item.numel() == 1 and grad_fn(item) is not None
    }
    return [losses[number] for number in sorted(losses, reverse=True) if number >= since]
