"""Wrappers for what happens between a backward pass and its step: clipping, and a scaler."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch.compiler import is_compiling

from gradproof._torch import private
from gradproof._torch.patches import Patch
from gradproof.capture.hooks.context import Context
from gradproof.capture.hooks.optimizers import StepHooks

__tracebackhide__ = True  # pytest leaves these frames out
Function = Callable[..., Any]


def patches(context: Context, steps: StepHooks) -> list[Patch]:
    found = [Patch(torch.amp.GradScaler, "step", functools.partial(_scaler_step, context, steps))]
    if private.CLIP:
        found.append(Patch(private.CLIP[0], private.CLIP[1], functools.partial(_clip, context)))
    return found


def _clip(context: Context, original: Function) -> Function:
    """The mode would see the multiplications, but neither the limit nor an empty list."""

    @functools.wraps(original)
    def clip(parameters: Any, max_norm: Any, *args: Any, **kwargs: Any) -> Any:
        if is_compiling() or not context.is_recording() or not isinstance(parameters, list):
            return original(parameters, max_norm, *args, **kwargs)
        had_mode = context.pause()
        try:
            return original(parameters, max_norm, *args, **kwargs)
        finally:
            context.resume(had_mode)
            context.safely(_clipped, context, parameters, max_norm, sys._getframe(1))

    return clip


def _clipped(context: Context, parameters: list[Any], limit: Any, frame: FrameType) -> None:
    limit = float(limit) if isinstance(limit, int | float) else None
    context.recorder.gradients.clip(parameters, limit, context.recorder.sites.deep(frame))


def _scaler_step(context: Context, steps: StepHooks, original: Function) -> Function:
    """A step that the scaler skips calls no hook."""

    @functools.wraps(original)
    def step(scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        if is_compiling() or not context.active or not scaler.is_enabled():
            return original(scaler, optimizer, *args, **kwargs)
        before = context.trace.last_step
        result = original(scaler, optimizer, *args, **kwargs)
        if context.trace.last_step == before:
            steps.skipped(optimizer, sys._getframe(1))
        return result

    return step
