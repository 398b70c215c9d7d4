"""Records the collectives of torch.distributed, which write behind autograd's back."""

from __future__ import annotations

import torch

from gradproof._torch import distributed, private
from gradproof._torch.graph import grad_fn
from gradproof._torch.operations import tensors_in
from gradproof.capture.forward.recorder import Call, Recorder
from gradproof.trace import optable
from gradproof.trace.records import CutKind, Value
from gradproof.trace.replication import Crossing


def ran(recorder: Recorder, call: Call) -> None:
    ranks = distributed.ranks_of(call.kwargs.get("group"))
    if not call.tensors or len(ranks) < 2:
        return
    name, replication = call.op.name, recorder.trace.replication
    source = call.inputs[-1]
    replication.talks |= not source.scalar and (source.in_graph or source.from_gradient)
    if source.leaf or source.via_data or source.from_weights:
        replication.weights_sent_in = recorder.trace.step
    if recorder.cuts.function_depth:
        if name in optable.GATHERS or _is_sum(call):
            summed = None if name in optable.GATHERS else private.state_of(call.tensors[0])
            recorder.inner_collective = recorder.trace.tick(), call.kwargs.get("group"), summed
    elif name in optable.REDUCERS:
        _reduced(recorder, call, ranks)
    elif name in optable.GATHERS | optable.EXCHANGES:
        _moved(recorder, call, ranks)


def _reduced(recorder: Recorder, call: Call, ranks: tuple[int, ...]) -> None:
    source, trace = call.inputs[0], recorder.trace
    if source.from_gradient and not source.scalar:
        leaves = source.gradient_of.bit if source.gradient_of else (1 << len(trace.leaves)) - 1
        trace.replication.suspect("reduced", recorder.sites.deep(call.frame), trace.step, leaves)
    elif _is_sum(call) and _is_activation(owner := _owner(recorder, source)):
        owner.crossing = Crossing(recorder.sites.deep(call.frame), trace.tick(), ranks)
        trace.replication.has_crossings = True


def _is_sum(call: Call) -> bool:
    return call.op.name in optable.REDUCERS and distributed.is_sum(call.kwargs.get("op"))


def _owner(recorder: Recorder, value: Value) -> Value:
    """The value whose memory a `.data` or `.detach()` shares. A number is summed so for the log."""
    if value.scalar or not value.cuts or value.op not in ("data", "detach"):
        return value
    known = (entry.value for entry in list(recorder.registry.entries.values()))
    return next((each for each in known if each.serial == value.cuts[-1].born), value)


def _moved(recorder: Recorder, call: Call, ranks: tuple[int, ...]) -> None:
    """What arrives has no history. A gather's other slots have theirs on other ranks."""
    targets = tensors_in(call.args[:1])
    olds, sources = call.inputs[: len(targets)], call.inputs[len(targets) :]
    site = recorder.sites.deep(call.frame)
    if site.within("/fsdp/") or any(old.leaf or old.via_data for old in olds):
        return  # weights are being put together
    is_own_slot = call.op.name in optable.GATHERS and len(targets) == len(ranks)
    own = ranks.index(distributed.placement()[0]) if is_own_slot else None
    if torch.is_grad_enabled() and any(map(_is_activation, sources)):
        cuts = recorder.cuts.leave(CutKind.COLLECTIVE, call.op.name, sources, call.frame)
    else:
        cuts = recorder.cuts.after(call.op.name, sources, call.frame, discrete=False)
    for slot, target in enumerate(targets):
        if call.op.name in optable.GATHERS or grad_fn(target) is None:
            value = Value(recorder.trace.tick(), optable.DATA, call.site, target.numel() == 1)
            value.from_gradient = any(source.from_gradient for source in sources)
            value.cuts = cuts if own in (None, slot) else ()
            recorder.registry.bind(target, value)


def _is_activation(value: Value) -> bool:
    return value.in_graph and value.leaf is None
