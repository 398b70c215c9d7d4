"""Hooks around optimizer steps. A step runs unwatched, apart from its closure."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from gradproof._torch import private
from gradproof.capture.hooks.context import Context
from gradproof.capture.state.steps import RunningStep
from gradproof.source.frames import frames


class AroundSteps:
    """Two functions to call before and after every optimizer's step."""

    def __init__(self, before: Callable[..., Any], after: Callable[..., None]) -> None:
        self._before, self._after = before, after
        self._handles: list[Any] = []

    def apply(self) -> None:
        if not self._handles:
            self._handles.append(register_optimizer_step_pre_hook(self._before))
            self._handles.append(register_optimizer_step_post_hook(self._after))

    def undo(self) -> None:
        while self._handles:
            private.remove_step_hook(self._handles.pop())


@dataclass
class _Running:
    """A step between its two hooks."""

    frame: FrameType  # of PyTorch's wrapper around `step`; gone from the stack if that raised
    step: RunningStep
    had_mode: bool


class StepHooks(threading.local):
    """Thread-local, because each thread has its own step in progress."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._running: _Running | None = None

    def recover(self) -> None:
        """Carry on watching if a step raised, and so never reached its second hook."""
        running = self._running
        if running is not None and running.frame not in frames(sys._getframe()):
            self._running = None
            self._context.resume(running.had_mode)

    def before(self, optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> Any:
        context = self._context
        if torch.compiler.is_compiling() or not context.active:
            return None
        self.recover()
        context.is_listening = False
        if self._running is not None:  # a wrapper or a subclass, calling the step inside it
            return None
        frame = sys._getframe(1)
        step = context.safely(self._begin, optimizer, frame)
        if step is None:
            return None
        self._running = running = _Running(frame, step, context.pause())
        if callable(kwargs.get("closure")):
            return args, {**kwargs, "closure": self._watched(running, kwargs["closure"])}
        if len(args) > 1 and callable(args[1]):
            return (args[0], self._watched(running, args[1]), *args[2:]), kwargs
        self._read_gradients(step)
        return None

    def _begin(self, optimizer: torch.optim.Optimizer, frame: FrameType) -> RunningStep:
        context = self._context
        if not context.trace.backward_calls:  # else a long evaluation would hide every forward pass
            context.recorder.repeats.reset()
        site = context.recorder.sites.deep(frame)
        return context.recorder.steps.begin(optimizer, site, frame, not context.is_unrecorded)

    def _read_gradients(self, step: RunningStep) -> None:
        context, is_first = self._context, not step.has_read
        context.safely(context.recorder.steps.read_gradients, step)
        if is_first:
            context.checks.call("before_step", step)
        if context.before_update is not None and context.active:
            context.before_update(step)

    def _watched(self, running: _Running, closure: Callable[..., Any]) -> Callable[..., Any]:
        context = self._context

        def watched_closure(*args: Any, **kwargs: Any) -> Any:
            self._running = None
            context.resume(running.had_mode)
            result = closure(*args, **kwargs)
            self._running, running.had_mode = running, context.pause()
            self._read_gradients(running.step)
            return result

        return watched_closure

    def after(self, optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
        if torch.compiler.is_compiling():
            return
        running, context = self._running, self._context
        if running is None or running.frame is not sys._getframe(1):
            return
        self._running = None
        context.safely(context.recorder.steps.end, running.step)
        context.checks.call("after_step", running.step)
        context.resume(running.had_mode)
        context.progressed()

    def skipped(self, wrapper: Any, frame: FrameType) -> None:
        """A GradScaler has found an overflow, and has not called the optimizer."""
        context = self._context
        optimizer = context.safely(context.recorder.steps.inside, wrapper)
        step = None if optimizer is None else context.safely(self._begin, optimizer, frame)
        if step is not None:
            step.step.skipped = True
            context.safely(context.recorder.steps.end, step)
            context.checks.call("after_step", step)
            context.progressed()
