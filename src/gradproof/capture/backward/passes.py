"""One run of the autograd engine: `backward` or `autograd.grad`."""

from __future__ import annotations

from collections.abc import Sequence
from types import FrameType
from typing import Any

from gradproof.capture.backward import failures
from gradproof.capture.backward.history import BackwardHistory
from gradproof.capture.backward.recorded_graph import RecordedGraph
from gradproof.capture.check import BackwardCall


class BackwardPass:
    """The checks hear of every pass. Its graph enters the trace while operations are recorded."""

    def __init__(
        self, history: BackwardHistory, call: BackwardCall, is_recorded: bool, frame: FrameType
    ) -> None:
        self.call = call
        self._history, self._recorder = history, history.recorder
        self._graph = RecordedGraph(history, call, frame) if is_recorded else None
        history.running = self
        self._recorder.checks.call("before_backward", call)

    def include(self, outputs: Sequence[Any]) -> None:
        """Another backward starts inside this one, as that of a reentrant checkpoint does."""
        if self._graph is not None:
            self._recorder.checks.call("inner_backward", outputs)
            self._graph.include(outputs)

    def finish(self, results: Sequence[Any], creates_graph: bool) -> None:
        call, trace, needed_hooks = self.call, self._recorder.trace, not self.call.hooks.is_idle
        self.remove_hooks()
        call.hooks.raise_failure()
        if self._graph is not None:
            self._graph.finish(results, creates_graph, needed_hooks)
        trace.backward_calls += 1
        trace.helper_calls += call.site.within("/autograd/functional.py")
        if call.accumulates:
            trace.last_backward = trace.tick()
        self._recorder.checks.call("after_backward", call)

    def fail(self, error: BaseException) -> None:
        if self._graph is not None and not self.call.owners:
            self._graph.walk()
        self.remove_hooks()
        self._recorder.checks.call("backward_failed", self.call, error)
        failures.explain(self._recorder, self.call, error)

    def remove_hooks(self) -> None:
        self.call.hooks.remove()
        self._history.running = None

    def close(self) -> None:
        """Its measurements may still be on their way, and must not keep the graph alive."""
        self.remove_hooks()
        self.call.outputs, self.call.targets, self.call.owners = [], (), {}
