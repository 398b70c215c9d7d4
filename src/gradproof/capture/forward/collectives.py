"""Records the collectives of torch.distributed, which write behind autograd's back."""

from __future__ import annotations

import torch

from gradproof._torch import distributed
from gradproof._torch.graph import grad_fn
from gradproof._torch.operations import tensors_in
from gradproof.capture.forward.recorder import Call, Recorder
from gradproof.trace import optable
from gradproof.trace.records import CutKind, Value


def ran(recorder: Recorder, call: Call) -> None:
    ranks = distributed.ranks_of(call.kwargs.get("group"))
    moves = call.op.name in optable.GATHERS | optable.EXCHANGES
    if moves and call.tensors and len(ranks) > 1 and not recorder.cuts.function_depth:
        _moved(recorder, call, ranks)


def _moved(recorder: Recorder, call: Call, ranks: tuple[int, ...]) -> None:
    """What arrives has no history. A gather's other slots have theirs on other ranks."""
    targets = tensors_in(call.args[:1])
    olds, sources = call.inputs[: len(targets)], call.inputs[len(targets) :]
    site = recorder.sites.deep(call.frame)
    if site.within("/fsdp/") or any(old.leaf or old.via_data for old in olds):
        return  # weights are being put together
    is_own_slot = call.op.name in optable.GATHERS and len(targets) == len(ranks)
    own = ranks.index(distributed.placement()[0]) if is_own_slot else None
    if torch.is_grad_enabled() and any(map(is_activation, sources)):
        cuts = recorder.cuts.leave(CutKind.COLLECTIVE, call.op.name, sources, call.frame)
    else:
        cuts = recorder.cuts.after(call.op.name, sources, call.frame, discrete=False)
    for slot, target in enumerate(targets):
        if call.op.name in optable.GATHERS or grad_fn(target) is None:
            value = Value(recorder.trace.tick(), optable.DATA, call.site, target.numel() == 1)
            value.from_gradient = any(source.from_gradient for source in sources)
            value.cuts = cuts if own in (None, slot) else ()
            recorder.registry.bind(target, value)


def is_activation(value: Value) -> bool:
    return value.in_graph and value.leaf is None
