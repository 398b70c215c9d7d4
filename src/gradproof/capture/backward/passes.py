"""Records one run of the autograd engine: `backward` or `autograd.grad`."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from functools import reduce
from operator import attrgetter
from types import FrameType
from typing import Any

import torch

from gradproof._torch import private
from gradproof._torch.graph import anchor_all, grad_fn, leaves_behind
from gradproof.capture.backward.edge_hooks import EdgeHooks, Exits
from gradproof.capture.forward.cuts import carried_by
from gradproof.capture.forward.recorder import Recorder
from gradproof.capture.state.tensors import link
from gradproof.source import syntax
from gradproof.trace import optable
from gradproof.trace.records import (
    Backward,
    Cut,
    CutKind,
    Leaf,
    Reuse,
    Value,
    bits,
    leaves_of,
    merge_cuts,
)

MOST_SHAPES = 64  # of backward passes that are kept for the rules
_UNMEANT = (CutKind.NUMPY, CutKind.CONSTRUCTOR, CutKind.MATH)
_PLAIN = optable.FINITE_DERIVATIVE | {optable.LEAF}
_MEMORY = 64  # backward passes; a value older than that is from an earlier step anyway


class BackwardHistory:
    """What all passes share: the shapes seen so far, and who got a gradient when."""

    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self.running: BackwardPass | None = None
        # For `check`: outputs with no history, and its chance to set gradients aside.
        self.beside_roots: list[Value] = []
        self.before_fill: Callable[[Iterable[Leaf]], None] = lambda leaves: None
        # Shapes whose real graph agreed with the trace and needed no gauge: no need to walk again.
        self.settled: set[object] = set()
        self._by_shape: dict[Any, Backward] = {}
        self._filled: deque[tuple[int, int]] = deque(maxlen=_MEMORY)

    def is_carried(self, cut: Cut) -> bool:
        """Have the leaves behind the cut had a gradient since its value was computed?"""
        if len(self._filled) == _MEMORY and cut.born < self._filled[0][0]:
            return True
        return any(serial > cut.born and leaves & cut.leaves for serial, leaves in self._filled)

    def filled(self, backward: Backward) -> None:
        self._filled.append((backward.serial, backward.reached))

    def returned_constants(
        self, tensors: list[torch.Tensor], beside_live: bool, frame: FrameType
    ) -> None:
        """Take the outputs of a checked function that have no history as if they were a loss."""
        recorder, trace = self.recorder, self.recorder.trace
        site = recorder.sites.deep(frame)
        roots = [recorder.value_of(tensor, site, frame) for tensor in tensors]
        if not roots and not beside_live:  # it returned numbers, arrays or strings
            roots = [Value(trace.tick(), optable.PYTHON, site, scalar=True)]
            roots[0].cuts = reduce(merge_cuts, recorder.escapes.latest.values(), ())
        self.arrived(carried_by(roots))
        if beside_live:
            self.beside_roots = [r for r in roots if any(c.kind in _UNMEANT for c in r.cuts)]
        else:
            trace.failed_backward[:] = [Backward(trace.tick(), site, roots, [], True, frozenset())]

    def arrived(self, cuts: tuple[Cut, ...]) -> None:
        arrivals = self.recorder.trace.cuts_reaching_loss
        for cut in cuts:
            arrivals[cut.key] = merge_cuts((arrivals.get(cut.key, cut),), (cut,))[0]

    def representative(self, backward: Backward, shape: object) -> Backward:
        trace = self.recorder.trace
        if shape not in self._by_shape:
            if len(self._by_shape) == MOST_SHAPES:
                note = f"graphs after {MOST_SHAPES} shapes: only their parameters were checked"
                trace.unobserved[note] = None
                return backward
            self._by_shape[shape] = backward
            trace.backwards.append(backward)
        return self._by_shape[shape]


class BackwardPass:
    """One run of the engine, from just before it starts until it returns or raises."""

    def __init__(
        self,
        backwards: BackwardHistory,
        outputs: Sequence[Any],
        targets: Sequence[Any],
        accumulates: bool,
        frame: FrameType,
    ) -> None:
        self._backwards = backwards
        self._recorder = recorder = backwards.recorder
        self._trace = trace = recorder.trace
        self._targets = targets
        site = recorder.sites.deep(frame)
        recorder.writes.poll_all()
        tensors = [output for output in outputs if isinstance(output, torch.Tensor)]
        roots = [recorder.value_of(tensor, site, frame) for tensor in tensors]
        constants, backwards.beside_roots = backwards.beside_roots, []
        cuts = carried_by(roots + constants)
        carried = frozenset(cut.key for cut in cuts if backwards.is_carried(cut))
        self.backward = Backward(
            trace.tick(), site, roots + constants, _behind(roots), accumulates, carried
        )
        self._hooks = EdgeHooks(trace)
        self._owners: dict[Any, Value] = {}
        self._leaves: dict[Leaf, None] = {}
        self._starts = list(zip(tensors, roots, strict=True))
        values = self.backward.values
        sites, keys = frozenset([v.site for v in values]), frozenset(cut.key for cut in cuts)
        self._shape = (site, sites, keys, carried, leaves_of(roots))
        hidden_writes = recorder.writes.last_unversioned > self._oldest_operation()
        is_odd = (
            hidden_writes
            or trace.compiled
            or any(v.has_non_finite_input or v.not_finite for v in values)
        )
        if self._shape in backwards.settled and not is_odd:
            self._leaves = {value.leaf: None for value in values if value.leaf is not None}
        else:
            self._walk()
            agrees = bits(self._leaves) == leaves_of(roots) and len(backwards.settled) < MOST_SHAPES
            if agrees and self._hooks.is_idle and all(v.op in _PLAIN for v in values):
                backwards.settled.add(self._shape)
        if targets:
            asked = {
                recorder.registry.known_leaf(t) for t in targets if isinstance(t, torch.Tensor)
            }
            self._leaves = {leaf: None for leaf in self._leaves if leaf in asked}
        is_first = not trace.backward_calls  # by then models are whole, and in their final modes
        nameless = [leaf for leaf in self._leaves if not leaf.name]
        unnamed = nameless if is_first else list(filter(recorder.names.need, nameless))
        if is_first:
            recorder.names.note_modes()
        if unnamed:
            recorder.gradients.meet(recorder.names.search(frame, unnamed), site)
        if hidden_writes:
            recorder.writes.find_silent(self._owners)
        backwards.before_fill(self._leaves)
        recorder.gradients.before_backward(list(self._leaves))
        backwards.arrived(cuts)
        backwards.running = self

    def _oldest_operation(self) -> int:
        values = reversed(self.backward.values)
        return next((value.serial for value in values if value.leaf is None), self._trace.clock)

    def _walk(self) -> None:
        """Visit the real graph, which has the last word on what is reached, and attach hooks."""
        registry, owners, hooks = self._recorder.registry, self._owners, self._hooks
        stamp, site = registry.stamp, self.backward.site
        measure = not private.is_being_traced()
        leaves: dict[Any, None] = self._leaves
        for tensor, root in self._starts:
            if (node := grad_fn(tensor)) is not None:
                owners[node] = node.metadata.get(stamp, root)
            elif root.leaf is not None and root.in_graph:
                self._leaves[root.leaf] = None
        pending = list(owners)
        while pending:
            node = pending.pop()
            owner = owners[node]
            gauged = measure and owner.op not in optable.TRANSPARENT
            exits: Exits = []
            for position, (behind, _) in enumerate(node.next_functions):
                if behind is None:
                    continue
                source = owners.get(behind)
                if source is None and type(behind).__name__ != private.LEAF_NODE:
                    # A node without a stamp is an inner part of the operation that uses it.
                    source = owners[behind] = behind.metadata.get(stamp, owner)
                    pending.append(behind)
                elif source is None:
                    source = registry.leaf_value(behind.variable, site)
                    leaves[source.leaf] = None
                if gauged and source is not owner and hooks.wants(owner, source):
                    exits.append((position, source))
            if exits:
                hooks.attach(node, owner, exits)
        anchor_all(owners)

    def include(self, outputs: Sequence[Any]) -> None:
        """Add the parameters of a backward inside this one, as reentrant checkpoints run."""
        registry = self._recorder.registry
        leaves = [
            registry.leaf(tensor, self.backward.site)
            for tensor in leaves_behind(outputs)
            if isinstance(tensor, torch.nn.Parameter) or registry.known_leaf(tensor)
        ]
        self._backwards.before_fill(leaves)
        self._recorder.gradients.before_backward(
            [leaf for leaf in leaves if leaf not in self._leaves]
        )
        self._leaves.update(dict.fromkeys(leaves))

    def finish(self, results: Sequence[Any], keeps_graph: bool, creates_graph: bool) -> None:
        self.abandon()
        trace, backward, leaves = self._trace, self.backward, list(self._leaves)
        if trace.compiled and backward.accumulates and any(map(private.is_compiled, self._owners)):
            # A compiled graph is linked to all of its inputs, even those that it sends nothing.
            tensors = zip(leaves, map(self._recorder.registry.tensor_of, leaves), strict=True)
            leaves = [leaf for leaf, t in tensors if t is None or t.grad is not None]
        kept = self._backwards.representative(backward, self._shape)
        backward.reached = bits(leaves)
        kept.reached |= backward.reached
        kept.count += 1
        spoiled = 0
        if backward.accumulates:
            spoiled = self._recorder.gradients.after_backward(kept, leaves)
            self._backwards.filled(backward)
        else:
            spoiled = self._returned(results, creates_graph)
            kept.used |= backward.reached
        poisoned = bool(trace.non_finite) and any(leaf.stepped_non_finite for leaf in leaves)
        found = self._hooks.settle(backward, 0 if poisoned else spoiled)
        if found is not None and not poisoned and len(trace.non_finite) < 8:
            trace.non_finite.setdefault((found.maker or backward).site, found)
        for value in backward.values:
            if value.leaf is None:
                if not value.first_backward:
                    value.first_backward = backward.serial
                elif backward.accumulates and value.first_backward <= trace.last_backward:
                    self._note_long_lived(value)
                if not keeps_graph:
                    value.freed_by = (backward.serial, kept)
        trace.backward_calls += 1
        trace.helper_calls += backward.site.within("/autograd/functional.py")
        if kept.count == 1 and not trace.optimizers:
            trace.names_optimizer |= any(syntax.mentions(s, "optim") for s in backward.site.stack)
        if backward.accumulates:
            trace.last_backward = trace.tick()
            self._recorder.escapes.end_of_forward()

    def _note_long_lived(self, value: Value) -> None:
        """A tensor computed once from one leaf and used on every step is taken for a parameter."""
        if value.leaves.bit_count() == 1 and value.serial < self._trace.backwards[0].serial:
            self._trace.long_lived.setdefault(value.leaves, value)

    def _returned(self, results: Sequence[Any], creates_graph: bool) -> int:
        """Record what `autograd.grad` returned. Returns the parameters with non-finite ones."""
        recorder, backward = self._recorder, self.backward
        pairs = zip(self._targets, results, strict=True)
        given = [(recorder.registry.known_leaf(t), grad) for t, grad in pairs if grad is not None]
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
        return recorder.gradients.returned([(leaf, grad) for leaf, grad in given if leaf])

    def fail(self, error: BaseException) -> None:
        """Keep what explains an error that the engine raised."""
        if not self._owners:
            self._walk()
        self.abandon()
        trace, backward, text = self._trace, self.backward, str(error)
        if "modified by an inplace operation" in text:
            self._recorder.writes.explain(text, self._owners, backward.site)
        elif "backward through the graph a second time" in text:
            trace.reuses.setdefault(backward.site, _reuse(backward))
        elif "does not require grad" in text and not all(root.in_graph for root in backward.roots):
            trace.failed_backward[:] = [backward]
        elif "not have been used in the graph" in text:
            trace.failed_backward[:] = [backward]
            asked = map(self._recorder.registry.known_leaf, self._targets)
            backward.reached = bits({leaf for leaf in asked if leaf and leaf not in self._leaves})

    def abandon(self) -> None:
        self._hooks.detach()
        self._backwards.running = None


def _behind(roots: list[Value]) -> list[Value]:
    found = {root for root in roots if root.in_graph}
    pending = list(found)
    while pending:
        for source in pending.pop().inputs:
            if source.in_graph and source not in found:
                found.add(source)
                pending.append(source)
    return sorted(found, key=attrgetter("serial"), reverse=True)


def _reuse(backward: Backward) -> Reuse:
    """Find the link from the fresh part of a graph into the part that is freed."""
    saves: dict[Value, bool] = {}
    for value in reversed(backward.values):
        keeps_tensors = value.leaf is None and value.op not in optable.TRANSPARENT
        saves[value] = keeps_tensors or any(saves.get(source) for source in value.inputs)
    links: list[tuple[Value, Value | None]] = [(root, None) for root in backward.roots]
    links += [(s, v) for v in reversed(backward.values) if not v.freed_by for s in v.inputs]
    for carried, consumer in links:
        if carried.freed_by and saves.get(carried):
            return Reuse(backward, *carried.freed_by, carried, consumer)
    return Reuse(backward)
