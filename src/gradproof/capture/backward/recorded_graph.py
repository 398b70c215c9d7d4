"""Enters the graph of a backward pass, and the gradients that it gives, into the trace."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from functools import partial
from types import FrameType
from typing import Any

import torch

from gradproof._torch import private, stats
from gradproof._torch.graph import anchor_all, grad_fn, leaves_behind
from gradproof._torch.readings import waits_allowed
from gradproof.capture.backward import loss_factors
from gradproof.capture.backward.edge_hooks import EdgeHooks, Exits
from gradproof.capture.backward.history import MOST_SHAPES, BackwardHistory
from gradproof.capture.check import BackwardCall
from gradproof.capture.forward import measurements
from gradproof.capture.forward.cuts import carried_by
from gradproof.capture.state.tensors import link
from gradproof.trace import optable
from gradproof.trace.ledger import Norms
from gradproof.trace.records import (
    Backward,
    Cut,
    CutKind,
    NonFinite,
    Value,
    behind,
    leaves_of,
    merge_cuts,
)
from gradproof.trace.training import Leaf, bits

_PLAIN = optable.FINITE_DERIVATIVE | {optable.LEAF}
_MOST_NON_FINITE = 8  # lines
_NEAR_ROOT = 8  # operations


def is_scaled(newest_first: list[Value]) -> bool:
    """Has a GradScaler multiplied the loss?"""
    return any(value.site.within("/grad_scaler.py") for value in newest_first[:_NEAR_ROOT])


class RecordedGraph:
    """It is made just before the engine starts, and fills in the `call`."""

    def __init__(self, history: BackwardHistory, call: BackwardCall, frame: FrameType) -> None:
        self._history, self._call = history, call
        self._recorder = recorder = history.recorder
        self._trace = recorder.trace
        self._edges = EdgeHooks(self._trace, call.hooks, history.doubted)
        self._leaves: dict[Leaf, None] = {}
        self._is_plain = False  # the real graph agreed with the trace, and has no risky operation
        recorder.writes.poll_all()
        self._describe(frame)
        self._find_leaves()
        self._name_leaves(frame)
        history.before_fill(self._leaves)
        self._before_fill(list(self._leaves))

    def _describe(self, frame: FrameType) -> None:
        history, call = self._history, self._call
        self._roots = roots = [self._recorder.value_of(t, call.site, frame) for t in call.outputs]
        ends, history.beside_roots = roots + history.beside_roots, []
        cuts, values = carried_by(ends), behind(roots)
        carried = frozenset(cut.key for cut in cuts if history.is_carried(cut))
        backward = Backward(self._trace.tick(), call.site, ends, values, call.accumulates, carried)
        backward.step = call.step = self._trace.step_of(leaves_of(roots))
        backward.scaled = is_scaled(values)
        self.backward = call.backward = backward
        sites, keys = frozenset([v.site for v in values]), frozenset(cut.key for cut in cuts)
        self._shape = (call.site, sites, keys, carried, leaves_of(roots))
        history.arrived(cuts)

    def _find_leaves(self) -> None:
        """The real graph is walked, unless one like it has shown that the trace tells it all."""
        recorder, history, values = self._recorder, self._history, self.backward.values
        hidden_writes = recorder.writes.last_unversioned > self._oldest_operation()
        is_odd = hidden_writes or self._trace.compiled or history.has_taken
        if self._shape in history.settled and not is_odd:
            self._leaves = {value.leaf: None for value in values if value.leaf is not None}
        else:
            self.walk()
            agrees = bits(self._leaves) == self._shape[-1]
            self._is_plain = agrees and all(value.op in _PLAIN for value in values)
        self._leaves.update({v.leaf: None for v in values if v.leaf and v.leaf.is_part})
        if hidden_writes:
            recorder.writes.find_silent(self._call.owners)
        if targets := self._call.targets:
            asked = {recorder.registry.known_leaf(t) for t in targets if torch.is_tensor(t)}
            self._leaves = {leaf: None for leaf in self._leaves if leaf in asked}

    def _name_leaves(self, frame: FrameType) -> None:
        names = self._recorder.names
        is_first = not self._trace.backward_calls  # by then models are whole, and in their modes
        unnamed = [f for f in self._leaves if not f.name and (is_first or names.need(f))]
        if is_first:
            names.note_modes()
        if unnamed or (is_first and names.could_improve(self._leaves)):
            self._recorder.steps.meet(names.search(frame, unnamed), self.backward.site)

    def _before_fill(self, leaves: list[Leaf]) -> None:
        if self.backward.accumulates:
            self._recorder.gradients.before_backward(leaves)
        by_hand = (leaf for leaf in leaves if not any(each.calls for each in leaf.optimizers))
        self._recorder.steps.weights.look_for_updates(by_hand)

    def _oldest_operation(self) -> int:
        values = reversed(self.backward.values)
        return next((value.serial for value in values if value.leaf is None), self._trace.clock)

    def walk(self) -> None:
        """Visit the real graph, which has the last word on what is reached, and attach hooks."""
        registry, owners = self._recorder.registry, self._call.owners
        for tensor, root in zip(self._call.outputs, self._roots, strict=True):
            if (node := grad_fn(tensor)) is not None:
                owners[node] = node.metadata.get(registry.stamp, root)
            elif root.leaf is not None and root.in_graph:
                self._leaves[root.leaf] = None
        measure = not private.is_being_traced()
        pending = list(owners)
        while pending:
            self._visit(pending.pop(), pending, measure)
        anchor_all(owners)
        loss_factors.note(dict(itertools.islice(owners.items(), len(self._roots))))

    def _visit(self, node: Any, pending: list[Any], measure: bool) -> None:
        registry, owners = self._recorder.registry, self._call.owners
        owner = owners[node]
        gauged = measure and owner.op not in optable.TRANSPARENT
        exits: Exits = []
        for position, (earlier, _) in enumerate(node.next_functions):
            if earlier is None:
                continue
            source = owners.get(earlier)
            if source is None and type(earlier).__name__ != private.LEAF_NODE:
                # A node without a stamp is an inner part of the operation that uses it.
                source = owners[earlier] = earlier.metadata.get(registry.stamp, owner)
                pending.append(earlier)
            elif source is None:
                source = registry.leaf_value(earlier.variable, self.backward.site)
                assert source.leaf is not None
                if not source.leaf.is_padded or source.leaves & self._shape[-1]:
                    self._leaves[source.leaf] = None
                if measure and source.leaf.is_taken:
                    arrived = partial(self._arrived, source.leaf)
                    self._call.hooks.add(earlier.register_prehook, arrived)
            if gauged and source is not owner and self._edges.wants(owner, source):
                exits.append((position, source))
        if exits:
            self._edges.attach(node, owner, exits)

    def _arrived(self, leaf: Leaf, gradients: Sequence[torch.Tensor | None]) -> None:
        self._recorder.gradients.arrived(leaf, gradients[0])

    def include(self, outputs: Sequence[Any]) -> None:
        """Add the parameters of a backward inside this one, as reentrant checkpoints run."""
        registry = self._recorder.registry
        leaves = [
            registry.leaf(tensor, self.backward.site)
            for tensor in leaves_behind(outputs)
            if isinstance(tensor, torch.nn.Parameter) or registry.known_leaf(tensor)
        ]
        self._history.before_fill(leaves)
        self._before_fill([leaf for leaf in leaves if leaf not in self._leaves])
        self._leaves.update(dict.fromkeys(leaves))

    def finish(self, results: Sequence[Any], creates_graph: bool, needed_hooks: bool) -> None:
        history, backward, recorder = self._history, self.backward, self._recorder
        if self._is_plain and not needed_hooks and len(history.settled) < MOST_SHAPES:
            history.settled.add(self._shape)
        if backward.accumulates:
            leaves, grads = self._filled()
            for leaf in leaves:
                leaf.backwards += 1
            backward.reached = bits(leaves)
            history.filled(backward.serial, backward.reached)
            recorder.escapes.end_of_forward()
        else:
            leaves, grads = self._returned(results, creates_graph)
            backward.reached = bits(self._leaves)
        kept = history.representative(backward, self._shape)
        kept.reached |= backward.reached
        kept.used |= 0 if backward.accumulates else backward.reached
        kept.count += 1
        kept.last_at = backward.serial
        self._mark_values(kept)
        forward = recorder.measurements.hand_over()
        settle = partial(self._settle, kept, leaves, forward, self._trace.last_backward)
        losses, edges = self._call.losses, self._edges.readings
        recorder.readings.later(settle, stats.norms(grads), losses, edges.lows, edges.highs)

    def _filled(self) -> tuple[list[Leaf], list[Any]]:
        leaves = list(self._leaves)
        grads = self._recorder.gradients.grads(leaves)
        if self._trace.compiled and any(map(private.is_compiled, self._call.owners)):
            # A compiled graph is linked to all of its inputs, even those that it sends nothing.
            leaves = [leaf for leaf, grad in zip(leaves, grads, strict=True) if grad is not None]
            grads = [grad for grad in grads if grad is not None]
        arrivals = self._recorder.gradients.arrivals
        for index, leaf in enumerate(leaves):
            if grads[index] is None:
                leaf.is_taken = self._history.has_taken = True
                grads[index] = arrivals.get(leaf)  # the norm of a norm is itself
        arrivals.clear()
        return leaves, grads

    def _settle(
        self,
        kept: Backward,
        leaves: list[Leaf],
        forward: measurements.Kept,
        since: int,
        norms: Norms,
        losses: list[float | None],
        *edges: list[Any],
    ) -> None:
        """The numbers of this pass have arrived."""
        trace, backward, ledger = self._trace, self.backward, self._recorder.gradients.ledger
        self._edges.settle(*edges)
        if backward.accumulates:
            spoiled = ledger.filled(kept, leaves, norms, backward.serial, backward.step)
        else:
            spoiled = ledger.returned(leaves, norms, backward.serial, backward.step)
        is_lost = stats.is_lost(losses, backward.accumulates)
        if (
            not (spoiled or is_lost)
            or self._is_poisoned()
            or len(trace.non_finite) >= _MOST_NON_FINITE
        ):
            return
        with waits_allowed():
            self._locate_non_finite(forward, losses, spoiled, since)

    def _locate_non_finite(
        self, forward: measurements.Kept, losses: list[float | None], spoiled: int, since: int
    ) -> None:
        trace, backward = self._trace, self.backward
        measurements.read_out(forward)
        for root, loss in zip(backward.roots, losses, strict=False):
            root.extremes = root.extremes if loss is None else (loss, loss)
        found = NonFinite(backward, 0, None, since)
        if spoiled:
            found = self._edges.readings.find(backward, spoiled, since, lambda value: value)
        found.step = backward.step
        first = trace.non_finite.setdefault((found.nan_source or backward).site, found)
        first.last_at, first.passes = backward.serial, first.passes + 1

    def _is_poisoned(self) -> bool:
        """Has a step already put a NaN into the weights? All that follows is a consequence."""
        trace = self._trace
        applied = trace.spoiled & self.backward.reached
        return bool(trace.non_finite_weights or (applied and trace.non_finite))

    def _mark_values(self, kept: Backward) -> None:
        backward, last = self.backward, self._trace.last_backward
        freed_by = (backward.serial, kept)
        for value in backward.values:
            if value.leaf is None:
                if not value.first_backward:
                    value.first_backward = backward.serial
                elif backward.accumulates and value.first_backward <= last:
                    self._note_long_lived(value)
                if not self._call.keeps_graph:
                    value.freed_by = freed_by

    def _note_long_lived(self, value: Value) -> None:
        """A tensor computed once from one leaf and used on every step is taken for a parameter."""
        if value.leaves.bit_count() == 1 and value.serial < self._trace.backwards[0].serial:
            self._trace.long_lived.setdefault(value.leaves, value)

    def _returned(
        self, results: Sequence[Any], creates_graph: bool
    ) -> tuple[list[Leaf], list[Any]]:
        """Record what `autograd.grad` returned. Gives the leaves among it, and their gradients."""
        recorder, backward = self._recorder, self.backward
        asked = map(recorder.registry.known_leaf, self._call.targets)
        pairs = list(zip(asked, results, strict=True))
        given = [(leaf, grad) for leaf, grad in pairs if grad is not None]
        for leaf, grad in pairs:
            if leaf is not None and grad is None:
                leaf.found_empty = backward.site
        cuts = carried_by(backward.roots)
        if not creates_graph:
            by_inputs = all(
                leaf and not leaf.is_parameter and not leaf.optimizers for leaf, _ in given
            )
            op = optable.INPUT_GRADIENT if by_inputs else optable.GRADIENT
            cut = Cut(
                backward.site, CutKind.GRAD, op, leaves_of(backward.roots), self._trace.tick()
            )
            cuts = merge_cuts(cuts, (cut,))
        for _, grad in given:
            value = Value(self._trace.tick(), optable.GRADIENT, backward.site, grad.numel() == 1)
            value.from_gradient = True
            value.cuts = cuts
            if (node := grad_fn(grad)) is not None and recorder.registry.stamp not in node.metadata:
                link(value, tuple(backward.roots))
                node.metadata[recorder.registry.stamp] = value
            if node is None or value.in_graph:
                recorder.registry.bind(grad, value)
        return [leaf for leaf, _ in given if leaf], [grad for leaf, grad in given if leaf]
