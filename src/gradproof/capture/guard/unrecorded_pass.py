"""One run of the autograd engine between recorded steps."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch

from gradproof._torch import private, readings, stats
from gradproof._torch.graph import root_nodes
from gradproof.capture.backward import failures
from gradproof.capture.backward.edge_hooks import NodeHooks
from gradproof.capture.check import BackwardCall
from gradproof.capture.guard.evidence import Evidence
from gradproof.source.sites import Site
from gradproof.trace import optable
from gradproof.trace.records import Backward, Overwrite, Value, Write, leaves_of

if TYPE_CHECKING:
    from gradproof.capture.guard.monitor import Monitor


class UnrecordedPass:
    """Has the methods of `BackwardPass`, and does as little as will still explain a failure."""

    def __init__(
        self, monitor: Monitor, outputs: Sequence[Any], accumulates: bool, site: Site
    ) -> None:
        self._monitor, self._recorder, self._site = monitor, monitor.recorder, site
        self._roots = roots = root_nodes(outputs)
        self._hooks = NodeHooks()
        tensors = [output for output in outputs if isinstance(output, torch.Tensor)]
        self._is_constant = not all(tensor.requires_grad for tensor in tensors)
        losses: list[Any] = [
            stats.number(tensor) for tensor in tensors if tensor.grad_fn is not None
        ]
        is_prompt = monitor.may_wait or all(map(readings.is_prompt, tensors))
        graph = monitor.shapes.recognise(roots, site, with_entrances=not is_prompt)
        monitor.nans.before_backward()
        if accumulates:
            monitor.steps.before_backward(graph.shape)
        is_lost = False
        if is_prompt and not monitor.nans.spoiled:
            with readings.waits_allowed():
                losses = readings.now(losses)
            is_lost = stats.is_lost(losses, accumulates)
        if is_lost:
            monitor.nans.weigh_all()
            graph = monitor.shapes.walk(roots, site)
        self._is_lost = is_lost
        monitor.notice(graph.shape)
        step = self._recorder.trace.step_of(graph.shape.reached)
        self.call = BackwardCall(tensors, site, step, accumulates, None)
        self._evidence = evidence = Evidence(graph, len(roots), step)
        evidence.accumulates, self._losses = accumulates, losses
        if not (monitor.nans.spoiled or private.is_being_traced()):
            if is_lost:
                evidence.search(graph)
            elif not is_prompt:
                evidence.take_precautions(graph)
            evidence.attach(graph, self._hooks)

    def finish(self, results: Sequence[Any], keeps_graph: bool, creates_graph: bool) -> None:
        self.abandon()
        self._hooks.raise_failure()
        trace, monitor = self._recorder.trace, self._monitor
        trace.backward_calls += 1
        trace.helper_calls += self._site.within("/autograd/functional.py")
        if self._evidence.accumulates:
            trace.last_backward = trace.tick()
        if not keeps_graph:
            monitor.freed = private.next_sequence_number(), self._site
        monitor.nans.after_backward(self._evidence, self._losses, self._is_lost)

    def fail(self, error: BaseException) -> None:
        """Keep what explains an error that the engine raised."""
        self.abandon()
        trace, text = self._recorder.trace, str(error)
        graph = self._monitor.shapes.walk(self._roots, self._site)
        backward, values, _ = self._monitor.labels.reconstruct(graph.shape, len(self._roots))
        backward.step = trace.step
        owners = dict(zip(graph.nodes.values(), values, strict=True))
        node = failures.node_named_in(text, owners)
        failures.note(self._recorder, error, self._site, node and owners[node].site)
        if failures.OVERWRITTEN in text:
            found = self._overwrite(owners, text)
            trace.overwrites[found.site] = found
        elif failures.FREED in text:
            self._mark_freed(owners)
            trace.reuses[self._site] = failures.reuse(backward)
        elif self._is_constant:
            trace.failed_backward[:] = [backward]

    def _overwrite(self, owners: dict[Any, Value], error: str) -> Overwrite:
        """The write itself was not seen, unless it was an optimizer's step."""
        step = self._recorder.trace.step
        for node, value in owners.items():
            for name, saved in private.saved_tensors(node):
                if private.is_outdated(node, name):
                    leaf = self._recorder.registry.known_leaf(private.base_or_self(saved))
                    for optimizer in leaf.optimizers if leaf else ():
                        if optimizer.steps:
                            write = Write(0, optimizer.latest.site, optable.STEP)
                            return Overwrite(write, write.site, value, error, step)
                    return Overwrite(None, value.site, value, error, step)
        return Overwrite(None, self._site, None, error, step)

    def _mark_freed(self, owners: dict[Any, Value]) -> None:
        number, site = self._monitor.freed
        old = [
            value
            for node, value in owners.items()
            if node.next_functions and private.sequence_number(node) < number
        ]
        if old and site is not None:
            freed_at = max(value.serial for value in old) + 1
            earlier = Backward(freed_at, site, [], [], True, frozenset(), used=leaves_of(old))
            for value in old:
                value.freed_by = (freed_at, earlier)

    def abandon(self) -> None:
        self._hooks.remove()
