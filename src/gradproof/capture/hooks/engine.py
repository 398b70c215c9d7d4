"""The wrapper around autograd's engine."""

from __future__ import annotations

import functools
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch.compiler import is_compiling

from gradproof._torch import private
from gradproof._torch.patches import Patch
from gradproof.capture.backward.passes import BackwardPass
from gradproof.capture.check import BackwardCall
from gradproof.capture.hooks.context import Context
from gradproof.capture.hooks.optimizers import StepHooks
from gradproof.source.frames import frames

__tracebackhide__ = True  # pytest leaves these frames out

_GRADCHECK = "torch.autograd.gradcheck"
_OLD_THREAD = "a thread that is older than the watch: only its parameters were checked"


def patches(context: Context, steps: StepHooks) -> list[Patch]:
    wrap = functools.partial(_wrap, context, steps)
    return [Patch(private.ENGINE[0], private.ENGINE[1], wrap)] if private.ENGINE else []


def _wrap(context: Context, steps: StepHooks, run: Callable[..., Any]) -> Callable[..., Any]:
    def run_engine(outputs: Any, *args: Any, **kwargs: Any) -> Any:
        if is_compiling() or not context.active:
            return run(outputs, *args, **kwargs)
        accumulates, frame = bool(kwargs.get("accumulate_grad")), sys._getframe(1)
        if private.in_backward():
            if context.backwards.running is not None and accumulates:
                context.safely(context.backwards.running.include, outputs)
            return run(outputs, *args, **kwargs)
        if any(each.f_globals.get("__name__") == _GRADCHECK for each in frames(frame)):
            return run(outputs, *args, **kwargs)  # a test of PyTorch's, and no part of training
        if private.in_transform():
            results = run(outputs, *args, **kwargs)
            context.trace.backward_calls += 1
            context.progressed()
            return results
        steps.recover()
        _, keeps_graph, creates_graph, targets = args[:4]
        running = context.safely(_begin, context, outputs, targets, accumulates, keeps_graph, frame)
        if running is None:
            return run(outputs, *args, **kwargs)
        had_mode = context.pause()
        try:
            results = run(outputs, *args, **kwargs)
        except RuntimeError as error:
            context.safely(running.fail, error)
            raise
        else:
            context.safely(running.finish, results, creates_graph)
        finally:
            running.close()
            context.resume(had_mode)
        context.progressed()
        return results

    return run_engine


def _begin(
    context: Context, outputs: Any, targets: Any, accumulates: bool, keeps: bool, frame: FrameType
) -> BackwardPass:
    context.stop_listening()
    if threading.get_ident() not in context.threads and not context.is_unrecorded:
        context.trace.unobserved[_OLD_THREAD] = None
    tensors = [output for output in outputs if isinstance(output, torch.Tensor)]
    site = context.recorder.sites.deep(frame)
    call = BackwardCall(tensors, targets or (), site, context.trace.step, accumulates, keeps)
    return BackwardPass(context.backwards, call, not context.is_unrecorded, frame)
