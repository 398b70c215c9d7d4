"""Records a custom `autograd.Function` as one operation, whatever it does inside."""

from __future__ import annotations

import functools
import itertools
from typing import Any

import torch

from gradproof._torch import private
from gradproof._torch.operations import Op, tensors_in
from gradproof.capture.check import AppliedFunction
from gradproof.capture.forward.cuts import carried_by
from gradproof.capture.forward.recorder import Call, Recorder
from gradproof.trace import optable
from gradproof.trace.records import Cut, CutKind, Value, leaves_of, merge_cuts

APPLY = Op(optable.FUNCTION)
_IDENTITY = Op("clone")


def applied(recorder: Recorder, call: Call, function: type, apply: Any, result: Any) -> None:
    _record(recorder, call, function, result)
    again = functools.partial(apply, **call.kwargs)
    use = AppliedFunction(function, again, call.args, result, call.frame, call.began or 1)
    recorder.checks.call("function_applied", use)


def _record(recorder: Recorder, call: Call, function: type, result: Any) -> None:
    outputs = tensors_in([result])
    if private.is_replicator(function):
        _replicated(recorder, call, outputs)
        return
    entries = recorder.registry.entries
    inside = [entries[id(output)].value for output in outputs if id(output) in entries]
    inner_cuts = carried_by(value for value in inside if not value.in_graph)
    runs_callable = any(callable(argument) for argument in call.args)
    if function.__module__.startswith("torch.") and not runs_callable:
        if len(outputs) == len(call.tensors):  # PyTorch's own way to hang hooks on tensors
            call.op = _IDENTITY
            recorder.pass_through(call, outputs)
            return
    known = {cut.key for cut in carried_by(call.inputs)}
    fresh = tuple(cut for cut in inner_cuts if cut.key not in known)
    live = [output for output in outputs if output.requires_grad]
    if live:
        value = recorder.produce(call, live, call.inputs)
        value.function = function.__name__
        if not value.scalar and any(source.scalar and source.in_graph for source in call.inputs):
            recorder.losses.scalar(value, call.frame)  # a loss that rides on another tensor
        if runs_callable:
            _checkpointed(recorder, call, value, fresh)
        elif fresh:
            _keep_closure_cuts(call, value, fresh)
    elif fresh and torch.is_grad_enabled():
        _blame_function(recorder, call, function, inside, inner_cuts)


def _checkpointed(recorder: Recorder, call: Call, value: Value, fresh: tuple[Cut, ...]) -> None:
    """A reentrant checkpoint reaches its parameters in its own backward."""
    value.leaves |= leaves_of(cut for cut in fresh if cut.kind is CutKind.NO_GRAD)
    note = "gradients inside reentrant checkpoints: only their parameters were checked"
    recorder.trace.unobserved[note] = None
    _follow_leaks(recorder, call, value, fresh)
    explained = (CutKind.NO_GRAD, CutKind.LEAKED)
    if doubts := tuple(cut._replace(doubtful=True) for cut in fresh if cut.kind not in explained):
        value.cuts = merge_cuts(value.cuts, doubts)


def _keep_closure_cuts(call: Call, value: Value, fresh: tuple[Cut, ...]) -> None:
    """The function's own backward serves its inputs, and no leaf that it got in another way."""
    closed_over = ~leaves_of(call.inputs)
    doubts = tuple(
        cut._replace(doubtful=True, leaves=leaves)
        for cut in fresh
        if (leaves := cut.leaves & closed_over)
    )
    if doubts:
        value.cuts = merge_cuts(value.cuts, doubts)


def _blame_function(
    recorder: Recorder, call: Call, function: type, outputs: list[Value], cuts: tuple[Cut, ...]
) -> None:
    """No output has a history. That grad mode was off inside is the doing of the call."""
    site = recorder.sites.deep(call.frame)
    moved = tuple(
        cut._replace(site=site, kind=CutKind.FUNCTION, op=function.__name__)
        if cut.kind is CutKind.NO_GRAD
        else cut
        for cut in cuts
    )
    for value in outputs:
        value.cuts = merge_cuts(moved[:1], moved)


def _replicated(recorder: Recorder, call: Call, copies: list[torch.Tensor]) -> None:
    """nn.DataParallel has copied the weights to each device. A copy stands for its original."""
    for copy, source in zip(copies, itertools.cycle(call.inputs)):
        recorder.registry.bind(copy, source)
        if source.leaf is not None:
            source.leaf.is_padded = True


def _follow_leaks(recorder: Recorder, call: Call, value: Value, inner: tuple[Cut, ...]) -> None:
    """What a reentrant checkpoint leaves behind, other than its outputs, never gets a history."""
    if taken := tuple(cut for cut in inner if cut.kind is CutKind.LEAKED):
        operand = Value(value.serial, optable.DATA, taken[0].site, scalar=False)
        operand.cuts = taken
        value.inputs += (operand,)
        value.cuts = merge_cuts(value.cuts, taken)
    for entry in reversed(list(recorder.registry.entries.values())):
        left = entry.value
        if left.serial > call.began and not (left.in_graph or left.scalar):
            moved = tuple(
                cut._replace(site=left.site, kind=CutKind.LEAKED)
                if cut.kind is CutKind.NO_GRAD and cut.born > call.began
                else cut
                for cut in left.cuts
            )
            left.cuts = moved
