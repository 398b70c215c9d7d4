"""Stand-ins for calls that only need to be noted: they pass everything through unchanged."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
import torch.fx
from torch.compiler import is_compiling

from gradproof._torch import private
from gradproof._torch.operations import Op, tensors_in
from gradproof._torch.patches import Patch
from gradproof.capture.check import Check
from gradproof.capture.hooks.context import Context
from gradproof.source import files
from gradproof.source.frames import variables
from gradproof.source.sites import Site, instruction_of

__tracebackhide__ = True  # pytest leaves these frames out
_SCRIPTED = "code in TorchScript: only its parameters were checked"
_ALIAS = Op("clone")
_DECORATORS = os.path.join(private.FOLDER, "utils", "_contextlib.py")  # as in `@torch.no_grad()`

# Is given the context, the calling frame, the call's result, and then its arguments.
Note = Callable[..., None]


def patches(context: Context) -> list[Patch]:
    table: list[tuple[Any, Note]] = [
        ((torch.Tensor, "as_subclass"), _recast),
        ((torch.nn.Module, "__setattr__"), _set_on_module),
        ((torch.set_grad_enabled, "__init__"), _switched),
        ((torch.inference_mode, "__enter__"), _entered_inference),
        ((torch.amp.GradScaler, "get_scale"), _asked_for_scale),
        ((torch.fx.Graph, "create_node"), _traced),
        *((at, _ran_script) for at in private.SCRIPT_CALLS),
    ]
    return [noting(context, at[0], at[1], note) for at, note in table if at]


def noting(caller: Context | Check, owner: Any, name: str, note: Note) -> Patch:
    """A stand-in that calls `note(caller, frame, result, *args)` once the call has returned."""

    def wrap(own: Any) -> Callable[..., Any]:
        original = own or getattr(owner, name)

        @functools.wraps(original)
        def stand_in(*args: Any, **kwargs: Any) -> Any:
            result = original(*args, **kwargs)
            if not is_compiling():
                action = functools.partial(note, **kwargs) if kwargs else note
                frame = sys._getframe(1)
                while frame.f_globals is globals() and frame.f_back:  # another stand-in of ours
                    frame = frame.f_back
                caller.safely(action, caller, frame, result, *args)
            return result

        return stand_in

    return Patch(owner, name, wrap)


def _recast(
    context: Context, frame: FrameType, result: Any, tensor: Any, *_: Any, **__: Any
) -> None:
    if context.is_recording():
        context.recorder.record(_ALIAS, (tensor,), {}, context.recorder.sites.caller(frame), result)


def _set_on_module(
    context: Context, frame: FrameType, _: None, module: Any, name: str, value: Any
) -> None:
    recorder = context.recorder
    if context.trace.rounds and isinstance(value, torch.nn.Module | torch.nn.Parameter):
        parameters = value.parameters() if isinstance(value, torch.nn.Module) else [value]
        for leaf in filter(None, map(recorder.registry.known_leaf, parameters)):
            leaf.attached = recorder.sites.at(recorder.sites.caller(frame))
    elif name == "requires_grad" and value is False:
        site = recorder.sites.at(recorder.sites.caller(frame))
        for parameter in module.parameters():
            if parameter.is_leaf and parameter.requires_grad:
                recorder.registry.leaf(parameter, site).flagged_frozen = site


def _switched(context: Context, frame: FrameType, _: None, switch: Any, mode: bool) -> None:
    context.recorder.cuts.switched(mode, context.recorder.sites.caller(frame))
    _tell_checks(context, mode, frame)


def _tell_checks(context: Context, is_on: bool, frame: FrameType) -> None:
    """Once for each line between two backward passes, and not of PyTorch's own."""
    if is_on and not context.is_listening:
        return
    while frame.f_back and (
        frame.f_code.co_name in ("__enter__", "__exit__") or frame.f_code.co_filename == _DECORATORS
    ):
        frame = frame.f_back
    line = id(frame.f_code), frame.f_lasti, context.trace.last_backward
    if line not in context.switched_at and not frame.f_code.co_filename.startswith(private.FOLDER):
        context.switched_at.append(line)
        context.checks.call("grad_switched", is_on, frame)


def _entered_inference(context: Context, frame: FrameType, _: None, switch: Any) -> None:
    if not switch.mode:
        return
    _tell_checks(context, False, frame)
    sites = context.recorder.sites
    context.trace.inference_entered = sites.at(frame)
    if not sites.is_user(frame):  # a decorator, whose place is the first line of its function
        code = getattr(variables(frame).get("func"), "__code__", None)
        if code is not None and not files.is_library(code.co_filename):
            context.trace.inference_entered = Site(instruction_of(code, 0))


def _asked_for_scale(context: Context, frame: FrameType, _: float, scaler: Any) -> None:
    """A program that asks between backward and the step allows for the scale itself."""
    if not context.is_unrecorded:
        context.recorder.gradients.tell(context.recorder.gradients.ledger.unscaled)


def _traced(context: Context, frame: FrameType, node: Any, graph: Any, *_: Any, **__: Any) -> None:
    sites = context.recorder.sites
    sites.fx_nodes.setdefault(graph, {})[node.name] = sites.at(frame).instruction


def _ran_script(
    context: Context, frame: FrameType, result: Any, /, *args: Any, **kwargs: Any
) -> None:
    tensors = tensors_in([result, *args, *kwargs.values()])
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
        context.recorder.look_away(_SCRIPTED)
