"""The parts of a guard, put together. The hooks turn to it while the recorder sleeps."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from traceback import walk_tb
from types import FrameType
from typing import Any

import torch

from gradproof._torch import private, readings, stats
from gradproof._torch.graph import grad_fn, root_nodes
from gradproof.capture.forward.recorder import Recorder
from gradproof.capture.guard.alarms import Alarms
from gradproof.capture.guard.course import CourseLog
from gradproof.capture.guard.evidence import Evidence
from gradproof.capture.guard.labels import Labels
from gradproof.capture.guard.nan_log import NanLog
from gradproof.capture.guard.quiet_pass import QuietPass
from gradproof.capture.guard.sentry import Sentry
from gradproof.capture.guard.shapes import Shape, Shapes
from gradproof.capture.state.steps import RunningStep
from gradproof.source.frames import frames, variables
from gradproof.source.sites import Site

SPELL = 5  # steps for which the recorder wakes


class Lookout:
    """`before_update` is given each step before it changes the weights, and may raise."""

    def __init__(
        self, recorder: Recorder, before_update: Callable[[RunningStep], None] | None
    ) -> None:
        self.recorder = recorder
        self.before_update = before_update
        self.may_wait = before_update is not None  # for the device
        self.alarms = Alarms()
        self.shapes = Shapes(recorder.registry)
        self.labels = Labels(recorder.registry)
        self.nans = NanLog(recorder, self.labels)
        self.sentry = Sentry(recorder, self.alarms, self.nans)
        self.course = CourseLog(recorder, self.alarms)
        # Autograd's count of nodes when a pass last freed a graph, and the line of that pass.
        self.freed: tuple[int, Site | None] = 0, None

    def start_afresh(self) -> None:
        self.nans.start_afresh()
        self.shapes.doubt()
        self.labels.owed = []

    def last_look(self, error: BaseException | None) -> None:
        """The program is over. Its last step may have made a NaN, or it may have left for one."""
        self.nans.weigh_all()
        trace = self.recorder.trace
        for loss, frame in () if self.nans.spoiled else unused_losses(error, self.freed[0]):
            with readings.waits_allowed():
                number = readings.now([stats.number(loss)])[0]
            if stats.is_lost([number], accumulates=False):
                graph = self.shapes.walk(
                    [loss.grad_fn], self.freed[1] or self.recorder.sites.at(frame)
                )
                evidence = Evidence(graph, 1, trace.step)
                evidence.losses = [number]
                evidence.search(graph)
                found = evidence.locate(self.labels, 0)
                found.backward.values[0].first_backward = 0
                trace.non_finite = {graph.shape.site: found}
                return

    def learn(self, outputs: Sequence[Any], frame: FrameType) -> None:
        """A recorded pass is about to run."""
        trace = self.recorder.trace
        graph = self.shapes.walk(root_nodes(outputs), self.recorder.sites.deep(frame))
        if graph.shape.first_seen and not graph.shape.parts <= self.labels.parts:
            trace.met_before[trace.step_of(graph.shape.reached)] = graph.shape.first_seen
        self.labels.learn(graph)

    def begin_pass(self, outputs: Sequence[Any], accumulates: bool, frame: FrameType) -> QuietPass:
        return QuietPass(self, outputs, accumulates, self.recorder.sites.deep(frame))

    def notice(self, shape: Shape) -> None:
        """Ring for a graph that has not been recorded. One that recurs is lain in wait for."""
        if shape.times_learnt:
            return
        step = self.recorder.trace.step_of(shape.reached)
        gap = step - shape.last_seen if shape.last_seen else 0
        shape.first_seen, shape.last_seen = shape.first_seen or step, step
        if shape.parts <= self.labels.parts:
            self.alarms.ring("shape", step)
        elif gap > SPELL:
            self.alarms.ring("recurring graph", shape.first_seen, due=step + gap - 1)
        else:
            self.alarms.ring("operations", shape.first_seen)


def unused_losses(error: BaseException | None, since: int) -> list[tuple[torch.Tensor, FrameType]]:
    """The single numbers that the program holds, whose graphs are newer than the last backward."""
    stack = [
        *frames(sys._getframe()),
        *(f for f, _ in walk_tb(error.__traceback__ if error else None)),
    ]
    scopes = [(variables(frame), frame) for frame in stack]
    scopes.append((vars(sys.modules["__main__"]), stack[0]))
    losses = [
        (item, frame)
        for scope, frame in scopes
        for item in scope.values()
        if type(item) is torch.Tensor and item.numel() == 1 and grad_fn(item) is not None
        if private.sequence_number(item.grad_fn) >= since
    ]
    return sorted(losses, key=lambda pair: -private.sequence_number(pair[0].grad_fn))
