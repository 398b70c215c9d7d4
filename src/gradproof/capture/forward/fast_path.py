"""A short cut for the usual operation: known tensors in, new tensors with a history out.

It records exactly what `Recorder.record` would, in one function, because on small models most of
the cost of watching is the number of Python calls per operation. A test compares the two.
"""

from __future__ import annotations

from types import FrameType
from typing import Any

import torch

from gradproof._torch import private
from gradproof._torch.graph import STRETCH
from gradproof._torch.operations import SCALARS, Op, refine
from gradproof.capture.forward import broadcasts
from gradproof.capture.forward.recorder import DEEPEST_GRAPH, Recorder
from gradproof.trace import optable
from gradproof.trace.records import Cut, Value, merge_cuts

_TENSOR = torch.Tensor
_TENSORS = frozenset({_TENSOR, torch.nn.Parameter})
_SCALARS = SCALARS | {slice, type(...)}
_ITEMS = _TENSORS | _SCALARS  # what a list or a tuple among the arguments may hold
_is_grad_enabled = torch.is_grad_enabled


def record(
    recorder: Recorder,
    op: Op,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    frame: FrameType,
    result: Any,
) -> bool:
    """False, with nothing recorded, if the operation is not a usual one."""
    registry, writes = recorder.registry, recorder.writes
    entries = registry.entries
    outputs = result if type(result) is tuple else (result,)
    for output in outputs:
        if type(output) is not _TENSOR or not output.requires_grad or id(output) in entries:
            return False
    if not (outputs and _is_grad_enabled()):
        return False

    tensors, inputs, leaves, depth = [], [], 0, 0
    least, is_all_inner = DEEPEST_GRAPH, True
    cuts: tuple[Cut, ...] = ()
    pending = [*args, *kwargs.values()][::-1]
    while pending:
        kind = type(argument := pending.pop())
        if kind in _TENSORS:
            entry = entries.get(id(argument))
            if entry is None or entry.requires_grad != argument.requires_grad:
                return False
            source, storage = entry.value, private.storage_id(argument)
            history = writes.by_storage.get(storage)
            if history and history[-1].serial > entry.seen and history[-1].op != optable.STEP:
                return False
            leaf = source.leaf
            if storage in writes.shared or (
                leaf and (leaf.first_use is None or leaf in recorder.awaited)
            ):
                return False
            tensors.append(argument)
            inputs.append(source)
            leaves |= source.leaves
            if not (its_depth := source.depth):  # a leaf, or a constant
                is_all_inner = False
            else:
                depth = its_depth if its_depth > depth else depth
                least = its_depth if its_depth < least else least
            if source.cuts and source.cuts is not cuts:
                cuts = merge_cuts(cuts, source.cuts)
        elif kind is float:  # it may have come out of a tensor, or be NaN or inf
            if recorder.escapes.latest or argument - argument:
                return False
        elif op.takes_integers and recorder.escapes.latest:
            return False
        elif kind not in _SCALARS:
            kinds = set(map(type, argument)) if kind in (tuple, list) else {kind}
            if not kinds <= _ITEMS:
                return False
            if not kinds <= _SCALARS:  # a shape, or a long list of indices, needs no closer look
                pending += argument[::-1]

    result = outputs[0]
    node, depth = result.grad_fn, depth + 1
    if node is None or depth > DEEPEST_GRAPH:
        return False
    name = refine(op, args, kwargs, result) if op.is_refined else op.name
    trace = recorder.trace
    trace.clock += 1
    value = Value(trace.clock, name, recorder.sites.at(frame), result.numel() == 1)
    value.in_graph, value.inputs, value.leaves, value.depth = True, tuple(inputs), leaves, depth
    value.cuts = cuts
    if not is_all_inner:
        _note_entries(recorder, inputs, tensors, depth)
    recorder.note_live(value, op, result, frame)
    if op.follows_shapes:
        broadcasts.follow(value, tensors, inputs, args, kwargs)
    if least // STRETCH < depth // STRETCH:
        registry.mark(node, value)
    else:
        node.metadata[registry.stamp] = value
    registry.bind(result, value)
    for output in outputs[1:]:
        registry.bind(output, value)
        if (node := output.grad_fn) is not None:
            registry.mark(node, value)
    return True


def _note_entries(
    recorder: Recorder, inputs: list[Value], tensors: list[torch.Tensor], depth: int
) -> None:
    for source, tensor in zip(inputs, tensors):  # noqa: B905 (a keyword costs time)
        if source.leaf:
            recorder.repeats.used(source.leaf, depth)
        elif not source.in_graph and source.extremes is None and tensor.is_floating_point():
            recorder.measurements.take(source, tensor)
