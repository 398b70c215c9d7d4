"""Records operations that change a tensor, or its `.data`, `.grad` or `.requires_grad`."""

from __future__ import annotations

import math
from types import FrameType
from typing import Any

import torch

from gradproof._torch import private, stats
from gradproof._torch.graph import grad_fn
from gradproof._torch.operations import tensors_in
from gradproof.capture.forward.recorder import Call, Recorder
from gradproof.capture.state.tensors import link
from gradproof.capture.state.write_log import region_of
from gradproof.trace import optable
from gradproof.trace.records import Overwrite, Value, Write

_ONLY_METADATA = frozenset({"detach", "squeeze", "unsqueeze", "t", "transpose", "share_memory"})
_REPLACES = frozenset({"zero", "fill", "copy", "normal", "uniform"})
_CLEARS = frozenset({"zero", "foreach_zero", "fill"})
_REFUSALS = ("in-place operation", "modified inplace", "Inplace update to inference")


def targets_of(call: Call) -> list[torch.Tensor]:
    """The tensors that a call writes to."""
    if call.kwargs.get("out") is not None:
        return tensors_in([call.kwargs["out"]])
    return tensors_in(call.args[:1]) or call.tensors[:1]


def before_write(recorder: Recorder, call: Call) -> None:
    """Take checksums, if a write that autograd can't see may matter to a pending backward."""
    trace = recorder.trace
    hidden = call.op.name == "set_data" or (call.inputs and call.inputs[0].via_data)
    pending = hidden and trace.last_forward > trace.last_backward
    call.checksums = {id(t): stats.checksum(t) for t in targets_of(call)} if pending else {}


def _changed(call: Call, target: torch.Tensor) -> bool:
    before = call.checksums.get(id(target))
    return before is None or before != stats.checksum(target)


def wrote(recorder: Recorder, call: Call) -> None:
    targets = targets_of(call)
    before = dict(zip(map(id, call.tensors), call.inputs, strict=False))
    for target in targets:
        old = before.get(id(target))
        if old is not None and old.op == optable.GRADIENT and call.op.name in _CLEARS:
            recorder.gradients.last_clear = call.site
        if call.op.name == "detach":
            recorder.produce(call, [target], call.inputs)
        elif call.op.name not in _ONLY_METADATA and _changed(call, target):
            _wrote_one(recorder, call, target, old, alone=len(targets) == 1)


def _wrote_one(
    recorder: Recorder, call: Call, target: torch.Tensor, old: Value | None, alone: bool
) -> None:
    tracked = torch.is_grad_enabled() and grad_fn(target) is not None
    sources = [value for value in call.inputs if value is not old] if alone else []
    write = Write(0, call.site, call.op.name, tracked, versioned=not (old and old.via_data))
    write.version, write.size = private.version(target), target.numel()
    write.of_view = private.base_of(target) is not None and (old is None or old.op != "linear")
    if tracked or not (old is not None and (old.in_graph or old.leaf)):
        keeps_old = old is not None and (tracked or call.op.name not in _REPLACES)
        value = recorder.produce(call, [target], [old, *sources] if old and keeps_old else sources)
        if old is not None and (old.via_data or not tracked):
            value.via_data = old.via_data
            value.op = optable.GRADIENT if old.op == optable.GRADIENT else value.op
        if tracked:
            _rebase(recorder, call, target, value)
        write.serial = value.serial
    else:
        write.serial = recorder.trace.tick()
        if old is not None and any(value.from_gradient for value in sources):
            recorder.gradients.update_by_hand([old], call.site, in_place=True)
    if not tracked or not write.versioned:  # the owner of a `.data` sees neither
        write.tracked = False
        _describe(recorder, call, write, sources)
        if not write.versioned:
            write.region = region_of(_written_part(call, target))
        if old is not None and old.leaf is not None and call.op.name == "copy":
            old.leaf.loaded = any(value.op == optable.DATA or value.cuts for value in sources)
    # Data that is prepared while no graph is waiting would only fill the log.
    is_data = not (tracked or write.cuts or (old is not None and (old.in_graph or old.via_data)))
    if is_data and recorder.trace.last_forward <= recorder.trace.last_backward:
        recorder.writes.last = write.serial
    else:
        recorder.writes.log(private.storage_id(target), write)


def _describe(recorder: Recorder, call: Call, write: Write, sources: list[Value]) -> None:
    if not any(value.from_gradient for value in sources):
        op = call.op.name if write.versioned or not torch.is_grad_enabled() else "set_data"
        write.cuts = recorder.cuts.after(op, sources, call.frame, discrete=False)
    if write.cuts:
        write.site = recorder.sites.deep(call.frame)
    # Rounding behind autograd's back is a straight-through estimator, and -inf is a mask.
    rounds = any(
        name in optable.PIECEWISE_CONSTANT for name in (call.op.name, *(v.op for v in sources))
    )
    masks = any(isinstance(a, float) and (math.isinf(a) or a <= -1e4) for a in call.args)
    write.benign = rounds or masks or bool(recorder.cuts.function_depth)


def _rebase(recorder: Recorder, call: Call, view: torch.Tensor, value: Value) -> None:
    """A write to a view is also a write to its base, whose history PyTorch has just rewritten."""
    base = private.base_of(view)
    if base is None or (node := grad_fn(base)) is None:
        return
    entry = recorder.registry.entries.get(id(base))
    if entry is not None and entry.value not in value.inputs:
        link(value, (*value.inputs, entry.value))
    recorder.registry.mark(node, value)


def _written_part(call: Call, target: torch.Tensor) -> torch.Tensor:
    if call.op.name != "setitem":
        return target
    part = target.detach()[call.args[1]]
    return part if private.storage_id(part) == private.storage_id(target) else target


def refused(recorder: Recorder, call: Call, error: BaseException) -> None:
    """PyTorch raised in the forward pass; keep the error if it is about writing in place."""
    if not any(text in str(error) for text in _REFUSALS):
        return
    site = call.site
    if not (call.op.in_place or call.kwargs.get("inplace")):  # it is noticed at the next read
        histories = (recorder.writes.by_storage.get(private.storage_id(t)) for t in call.tensors)
        site = next((history[-1].site for history in histories if history), site)
    recorder.trace.overwrites[site] = Overwrite(None, site, error=str(error))


def set_data(recorder: Recorder, call: Call) -> None:
    target, (old, new) = call.tensors[0], call.inputs[:2]
    if not new.leaves and not _changed(call, target):
        return
    write = Write(recorder.trace.tick(), call.site, "set_data", versioned=False)
    write.only = private.identity(target)
    _describe(recorder, call, write, [new])
    write.benign |= not old.in_graph  # state such as a spectral norm's vectors
    if old.leaf is not None and call.site.library and not write.cuts:
        old.leaf.loaded |= new.op == optable.DATA
    recorder.writes.log(private.storage_id(target), write)
    recorder.overwrite(target, old, write)
    recorder.registry.entries[id(target)].seen = recorder.trace.clock


def set_requires_grad(recorder: Recorder, call: Call) -> None:
    tensor, old = call.tensors[0], call.inputs[0]
    if tensor.requires_grad != old.in_graph and grad_fn(tensor) is None:
        site = old.site if old.leaf else recorder.sites.deep(call.frame)
        value = recorder.registry.bind_leaf(tensor, site, old.cuts, made_here=True)
        value.from_gradient = old.from_gradient
        if old.leaf is not None and value.in_graph and not old.leaf.reached:
            old.leaf.unfrozen_at = value.serial


def got_grad(recorder: Recorder, tensor: torch.Tensor, grad: Any, frame: FrameType) -> None:
    entry = recorder.registry.entries.get(id(tensor))
    by_torch = frame.f_globals.get("__name__", "").startswith("torch.")
    if entry is None or (by_torch and frame.f_code.co_name != "zero_grad"):
        return
    owner = entry.value
    if owner.leaf is not None and not by_torch:
        recorder.gradients.read(owner.leaf)
    if grad is None:
        if owner.in_graph and owner.leaf is None and not by_torch:
            recorder.trace.non_leaves.setdefault(owner.site, owner)
    elif not grad.requires_grad:
        value = Value(recorder.trace.tick(), optable.GRADIENT, owner.site, grad.numel() == 1)
        value.from_gradient = True
        recorder.registry.bind(grad, value)


def set_grad(recorder: Recorder, tensor: torch.Tensor, frame: FrameType) -> None:
    leaf = recorder.registry.known_leaf(tensor)
    if leaf is not None:
        recorder.gradients.last_clear = recorder.sites.at(frame)
        recorder.gradients.clear(leaf)
