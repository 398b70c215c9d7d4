"""Records operations that change a tensor, or its `.data`, `.grad` or `.requires_grad`."""

from __future__ import annotations

from functools import partial
from types import FrameType
from typing import Any

import torch

from gradproof._torch import private, stats
from gradproof._torch.graph import grad_fn
from gradproof._torch.operations import written
from gradproof.capture.forward.recorder import Call, Recorder
from gradproof.capture.state.tensors import link
from gradproof.capture.state.write_log import region_of
from gradproof.source.sites import Site
from gradproof.trace import optable
from gradproof.trace.records import Overwrite, Value, Write
from gradproof.trace.training import Leaf, Moment

_ONLY_METADATA = frozenset({"detach", "squeeze", "unsqueeze", "t", "transpose", "share_memory"})
_REPLACES = frozenset({"zero", "fill", "copy", "normal", "uniform"})
_CLEARS = frozenset({"zero", "foreach_zero"})
_REFUSALS = ("in-place operation", "modified inplace", "Inplace update to inference")


def before_write(recorder: Recorder, call: Call) -> None:
    """Take digests, if a write that autograd can't see may matter to a pending backward."""
    trace = recorder.trace
    hidden = call.op.name == "set_data" or (call.inputs and call.inputs[0].via_data)
    pending = hidden and trace.last_forward > trace.last_backward
    targets = written(call.args, call.kwargs) if pending else []
    call.digests = {id(t): stats.digest(t) for t in targets}
    for value in call.inputs[:1]:
        recorder.measurements.before_write(value)


def _compare_later(recorder: Recorder, call: Call, target: torch.Tensor, write: Write) -> None:
    if (before := call.digests.get(id(target))) is not None:
        recorder.readings.later(partial(_note_change, write), [before, stats.digest(target)])


def _note_change(write: Write, digests: list[int | None]) -> None:
    write.changed = digests[0] != digests[1]


def wrote(recorder: Recorder, call: Call) -> None:
    targets = written(call.args, call.kwargs)
    before = dict(zip(map(id, call.tensors), call.inputs, strict=False))
    olds = [before.get(id(target)) for target in targets]
    if call.op.name not in _ONLY_METADATA:
        _tell_of_gradients(recorder, call, targets, olds)
    for target, old in zip(targets, olds, strict=True):
        if call.op.name == "detach":
            recorder.produce(call, [target], call.inputs)
        elif call.op.name not in _ONLY_METADATA:
            _wrote_one(recorder, call, target, old, alone=len(targets) == 1)


def _tell_of_gradients(
    recorder: Recorder, call: Call, targets: list[torch.Tensor], olds: list[Value | None]
) -> None:
    leaves = [old.gradient_of for old in olds if old is not None and old.gradient_of]
    if not leaves:
        return
    gradients = recorder.gradients
    if call.op.name in _CLEARS and tuple(targets[0].shape) == leaves[0].shape:
        gradients.tell(gradients.ledger.clear, leaves, call.site)
    else:
        operands = [*call.inputs[len(targets) : len(call.tensors)], *call.args[1:2]]
        gradients.changed(leaves, call.op.name, operands, recorder.sites.deep(call.frame))


def _wrote_one(
    recorder: Recorder, call: Call, target: torch.Tensor, old: Value | None, alone: bool
) -> None:
    tracked = torch.is_grad_enabled() and grad_fn(target) is not None
    sources = [value for value in call.inputs if value is not old] if alone else []
    write = Write(0, call.site, call.op.name, tracked, versioned=not (old and old.via_data))
    write.of_view = private.base_of(target) is not None and (old is None or old.op != "linear")
    if tracked or old is None or not (old.in_graph or old.leaf):
        write.serial = _new_value(recorder, call, target, old, sources, tracked).serial
    else:
        write.serial = recorder.trace.tick()
        _wrote_to_weights(recorder, call, old, sources)
    if not tracked or not write.versioned:  # the owner of a `.data` sees neither
        write.tracked = False
        _describe(recorder, call, target, write, sources)
        if not write.versioned:
            write.region = region_of(_written_part(call, target))
    # Data that is prepared while no graph is waiting would only fill the log.
    is_data = not (tracked or write.cuts or (old is not None and (old.in_graph or old.via_data)))
    if not is_data or recorder.trace.last_forward > recorder.trace.last_backward:
        recorder.writes.log(private.storage_id(target), write)


def _new_value(
    recorder: Recorder,
    call: Call,
    target: torch.Tensor,
    old: Value | None,
    sources: list[Value],
    tracked: bool,
) -> Value:
    keeps_old = tracked or call.op.name not in _REPLACES
    value = recorder.produce(call, [target], [old, *sources] if old and keeps_old else sources)
    if old is not None and (old.via_data or not tracked):
        value.via_data, value.gradient_of = old.via_data, old.gradient_of
        value.op = optable.GRADIENT if old.op == optable.GRADIENT else value.op
    if tracked:
        _rebase(recorder, call, target, value)
    return value


def _wrote_to_weights(recorder: Recorder, call: Call, old: Value, sources: list[Value]) -> None:
    if any(value.from_gradient for value in sources):
        recorder.gradients.update_by_hand([old], call.site, in_place=True)
    if old.leaf is not None and call.op.name == "copy":
        old.leaf.loaded = any(value.op == optable.DATA or value.cuts for value in sources)
    elif old.leaf is not None and call.op.name in optable.INITIALISERS:
        old.leaf.loaded = False


def _describe(
    recorder: Recorder, call: Call, target: torch.Tensor, write: Write, sources: list[Value]
) -> None:
    """Say what a write that autograd does not record has put there."""
    if not any(value.from_gradient for value in sources):
        op = call.op.name if write.versioned or not torch.is_grad_enabled() else "set_data"
        write.cuts = recorder.cuts.after(op, sources, call.frame, discrete=False)
    if write.cuts or not write.versioned:
        write.site = recorder.sites.deep(call.frame)
    write.made_by = (call.op.name, *(value.op for value in sources))
    last = (*call.args, *call.kwargs.values())[-1]
    write.fill = last if isinstance(last, int | float) else None
    write.in_function = bool(recorder.cuts.function_depth)
    _compare_later(recorder, call, target, write)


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
    recorder.trace.overwrites[site] = Overwrite(None, site, None, str(error), recorder.trace.step)


def set_data(recorder: Recorder, call: Call) -> None:
    target, (old, new) = call.tensors[0], call.inputs[:2]
    if old.gradient_of is not None:
        _replaced_gradient(recorder, old.gradient_of, new, call.frame)
        return
    if old.leaf is not None and (old.leaf.is_released or not target.numel()):
        old.leaf.is_released = True  # it comes back with the same values
        old.leaf.shape = tuple(target.shape) if target.numel() else old.leaf.shape
        return
    write = Write(recorder.trace.tick(), call.site, "set_data", versioned=False)
    write.only, write.on_constant = private.identity(target), not old.in_graph
    if new.leaves:  # even if the numbers are the same, their history is lost
        call.digests = {}
    _describe(recorder, call, target, write, [new])
    if old.leaf is not None and call.site.library and not write.cuts:
        old.leaf.loaded |= new.op == optable.DATA
    if old.leaf is not None:
        dtype = str(target.dtype).removeprefix("torch.")
        old.leaf.cast_at = old.leaf.cast_at if dtype == old.leaf.dtype else call.site
        old.leaf.dtype = dtype
    recorder.writes.log(private.storage_id(target), write)
    recorder.overwrite(target, old, write)
    recorder.registry.entries[id(target)].seen = recorder.trace.clock


def set_requires_grad(recorder: Recorder, call: Call) -> None:
    tensor, old = call.tensors[0], call.inputs[0]
    if tensor.requires_grad != old.in_graph and grad_fn(tensor) is None:
        site = old.site if old.leaf else recorder.sites.deep(call.frame)
        value = recorder.registry.bind_leaf(tensor, site, old.cuts, made_here=True)
        value.from_gradient = old.from_gradient
        if old.leaf is not None:
            note_switch(recorder, old.leaf, value.in_graph, call.site)


def note_switch(recorder: Recorder, leaf: Leaf, requires_grad: bool, site: Site) -> None:
    """The leaf was frozen, or thawed."""
    trace = recorder.trace
    leaf.frozen = None if requires_grad else Moment(site, trace.step)
    leaf.thawed = Moment(site, trace.step) if requires_grad else None
    if requires_grad and not leaf.gradients.last:
        leaf.unfrozen_at = trace.tick()


def got_grad(recorder: Recorder, tensor: torch.Tensor, grad: Any, frame: FrameType) -> None:
    entry = recorder.registry.entries.get(id(tensor))
    if entry is None:
        return
    owner, gradients = entry.value, recorder.gradients
    if not frame.f_globals.get("__name__", "").startswith("torch."):
        if owner.leaf is not None:
            if grad is None:
                owner.leaf.found_empty = recorder.sites.at(frame)
            gradients.tell(gradients.ledger.read, owner.leaf)
        elif grad is None and owner.in_graph:
            recorder.trace.non_leaves.setdefault(owner.site, owner)
    if grad is not None and not grad.requires_grad:
        value = Value(recorder.trace.tick(), optable.GRADIENT, owner.site, grad.numel() == 1)
        value.from_gradient, value.gradient_of = True, owner.leaf
        recorder.registry.bind(grad, value)


def set_grad(recorder: Recorder, call: Call) -> None:
    tensor, frame = call.tensors[0], call.frame
    leaf, gradients = recorder.registry.known_leaf(tensor), recorder.gradients
    if leaf is None:
        return
    if tensor.grad is None:
        gradients.tell(gradients.ledger.clear, [leaf], recorder.sites.at(frame))
    else:
        entry = recorder.registry.entries.get(id(tensor.grad))
        _replaced_gradient(recorder, leaf, entry.value if entry else None, frame)


def _replaced_gradient(recorder: Recorder, leaf: Leaf, new: Value | None, frame: FrameType) -> None:
    gradients = recorder.gradients
    if new is not None and new.from_gradient and new.op in optable.CLAMPS:
        gradients.changed([leaf], new.op, [], recorder.sites.deep(frame))
    elif new is not None and new.op in optable.BLANKS:
        gradients.tell(gradients.ledger.clear, [leaf], recorder.sites.at(frame))
    elif new is None or new.gradient_of is not leaf:  # else it is the end of a `p.grad *= x`
        gradients.tell(gradients.ledger.replaced, leaf, recorder.sites.at(frame))
