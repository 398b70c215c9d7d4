"""The parts of a guard, put together. The hooks turn to it between recorded steps."""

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
from gradproof.capture.guard.course import CourseLog
from gradproof.capture.guard.evidence import Evidence
from gradproof.capture.guard.labels import Labels
from gradproof.capture.guard.nan_log import NanLog
from gradproof.capture.guard.requests import RecordingRequests
from gradproof.capture.guard.shapes import Shape, Shapes
from gradproof.capture.guard.step_monitor import StepMonitor
from gradproof.capture.guard.unrecorded_pass import UnrecordedPass
from gradproof.capture.state.steps import RunningStep
from gradproof.source.frames import frames, variables
from gradproof.source.sites import Site

WINDOW = 5  # steps that are recorded after a change


class Monitor:
    """`before_update` is given each step before it changes the weights, and may raise."""

    def __init__(
        self, recorder: Recorder, before_update: Callable[[RunningStep], None] | None
    ) -> None:
        self.recorder = recorder
        self.before_update = before_update
        self.may_wait = before_update is not None  # for the device
        self.requests = RecordingRequests()
        self.shapes = Shapes(recorder.registry)
        self.labels = Labels(recorder.registry)
        self.nans = NanLog(recorder, self.labels)
        self.steps = StepMonitor(recorder, self.requests, self.nans)
        self.course = CourseLog(recorder, self.requests)
        # Autograd's count of nodes when a pass last freed a graph, and the line of that pass.
        self.freed: tuple[int, Site | None] = 0, None

    def start_afresh(self) -> None:
        self.nans.start_afresh()
        self.shapes.doubt()
        self.labels.unlocated = []

    def last_look(self, error: BaseException | None) -> None:
        """The program is over. Its last step may have made a NaN, or it may have left for one."""
        self.nans.weigh_all()
        number, site = self.freed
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
            evidence = Evidence(graph, 1, self.recorder.trace.step)
            evidence.losses = losses
            evidence.search(graph)
            found = evidence.locate(self.labels, 0)
        found.backward.values[0].first_backward = 0
        self.recorder.trace.non_finite = {site: found}
        return True

    def learn(self, outputs: Sequence[Any], frame: FrameType) -> None:
        """A recorded pass is about to run."""
        trace = self.recorder.trace
        graph = self.shapes.walk(root_nodes(outputs), self.recorder.sites.deep(frame))
        if graph.shape.first_seen and not graph.shape.parts <= self.labels.parts:
            trace.met_before[trace.step_of(graph.shape.reached)] = graph.shape.first_seen
        self.labels.learn(graph)

    def begin_pass(
        self, outputs: Sequence[Any], accumulates: bool, frame: FrameType
    ) -> UnrecordedPass:
        return UnrecordedPass(self, outputs, accumulates, self.recorder.sites.deep(frame))

    def notice(self, shape: Shape) -> None:
        """Request recording for a new graph. If it is periodic, start just before it is due."""
        if shape.times_learnt:
            return
        step = self.recorder.trace.step_of(shape.reached)
        gap = step - shape.last_seen if shape.last_seen else 0
        shape.first_seen, shape.last_seen = shape.first_seen or step, step
        if shape.parts <= self.labels.parts:
            self.requests.add("shape", step)
        elif gap > WINDOW:
            self.requests.add("recurring graph", shape.first_seen, due=step + gap - 1)
        else:
            self.requests.add("operations", shape.first_seen)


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
