"""A short cut for the usual operation: live tensors in, one live tensor out, nothing to remark.

It records exactly what `Recorder.record` would, in one function, because on small models most of
the cost of watching is the number of Python calls per operation. A test compares the two.
"""

from __future__ import annotations

from types import FrameType
from typing import Any

import torch

from gradproof._torch import private
from gradproof._torch.graph import STRETCH
from gradproof._torch.operations import SCALARS, Op
from gradproof.capture.forward import broadcasts
from gradproof.capture.forward.recorder import Recorder
from gradproof.trace import optable
from gradproof.trace.records import Value

_TENSORS = (torch.Tensor, torch.nn.Parameter)


def record(
    recorder: Recorder,
    op: Op,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    frame: FrameType,
    result: Any,
) -> bool:
    """False, with nothing recorded, if the operation is not a usual one."""
    is_new = id(result) not in recorder.registry.entries
    if not (op.is_usual and is_new and result.requires_grad and torch.is_grad_enabled()):
        return False

    entries, writes = recorder.registry.entries, recorder.writes
    tensors, inputs, leaves, depth = [], [], 0, 0
    for argument in (*args, *kwargs.values()) if kwargs else args:
        kind = type(argument)
        if kind in _TENSORS and (entry := entries.get(id(argument))) is not None:
            source = entry.value
            storage = private.storage_id(argument)
            history = writes.by_storage.get(storage)
            if (
                source.in_graph
                and argument.requires_grad
                and not (source.cuts or source.not_finite or storage in writes.shared)
                and (source.leaf is None or source.leaf.first_use is not None)
                and not (
                    history and history[-1].serial > entry.seen and history[-1].op != optable.STEP
                )
            ):
                tensors.append(argument)
                inputs.append(source)
                leaves |= source.leaves
                if source.depth > depth:
                    depth = source.depth
                continue
        elif kind in SCALARS or (kind is tuple and SCALARS.issuperset(map(type, argument))):
            may_have_escaped = recorder.escapes.latest and (kind is float or op.takes_integers)
            if not may_have_escaped:
                continue
        return False

    node = result.grad_fn
    if node is None or depth + 1 >= STRETCH:
        return False
    trace, site = recorder.trace, recorder.sites.at(frame)
    trace.last_forward = trace.clock = serial = trace.clock + 1
    value = Value(serial, op.name, site, result.numel() == 1, True, tuple(inputs), leaves)
    value.depth = depth + 1
    if op.follows_shapes:
        broadcasts.follow(value, tensors, inputs, args, kwargs)
    node.metadata[recorder.registry.stamp] = value
    trace.last_values[leaves] = (serial, site)
    recorder.registry.bind(result, value)
    recorder.cuts.region = None
    return True
