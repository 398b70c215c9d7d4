"""One spell of watching: installs the hooks, contains their failures, and removes them."""

from __future__ import annotations

import os
import traceback
import weakref
from collections.abc import Callable

from gradproof._torch import private
from gradproof.capture.hooks import wrappers
from gradproof.capture.hooks.compiled import Compiled
from gradproof.capture.hooks.context import Context
from gradproof.capture.hooks.derivatives import Derivatives
from gradproof.capture.hooks.mode import Mode
from gradproof.capture.hooks.optimizers import StepHooks
from gradproof.capture.state.tensors import TraceTooLarge
from gradproof.source.tracebacks import format_without_us
from gradproof.trace.records import Trace

_ACTIVE: weakref.WeakSet[Session] = weakref.WeakSet()


class Session:
    """Records into `trace` between `start` and `stop`. `failure` is our own traceback, if any."""

    def __init__(
        self, on_progress: Callable[[], None], on_abort: Callable[[], None], eager: bool = False
    ) -> None:
        self.trace = Trace()
        self.failure: str | None = None
        self._on_progress = on_progress
        self._on_abort = on_abort
        self.context = context = Context(self.trace, self._progressed, self._abort)
        self._mode = context.mode = Mode(context)
        steps = StepHooks(context, [])
        self.derivatives = Derivatives(context)
        context.patches = [*wrappers.patches(context, steps, self.derivatives), steps]
        self._compiled = Compiled(context, eager)

    @property
    def active(self) -> bool:
        return self.context.active

    def start(self) -> None:
        self.trace.unobserved.update(dict.fromkeys(private.MISSING))
        if private.CAN_WATCH:
            self.context.active = True
            _ACTIVE.add(self)
            self.context.patch()
            self._compiled.apply()
            self.context.resume(True)

    def stop(self) -> None:
        self.context.safely(self.context.recorder.gradients.close)
        self.remove()

    def crashed(self, error: Exception) -> None:
        """Keep the exception that ended the watched code."""
        self.trace.crash = format_without_us(error)
        if "Expected to have finished reduction" in str(error):
            frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
            self.trace.ddp_error_site = self.context.recorder.sites.deep(frames[-1])

    def remove(self) -> None:
        context = self.context
        if context.active:
            context.active = False
            _ACTIVE.discard(self)
            private.MET_HOOKS.discard(context)
            context.unpatch()
            self._compiled.undo()
            self._mode.retire()
            context.recorder.registry.clear()

    def _abort(self, error: Exception) -> None:
        if isinstance(error, TraceTooLarge):
            self.trace.unobserved[f"the rest of the run: watching stopped, as {error}"] = None
        else:
            self.failure = "".join(traceback.format_exception(error))
        self.trace.cut_short = True
        self.remove()
        self._on_abort()

    def _progressed(self) -> None:
        if self.active:
            self._compiled.presume_backward()
            self._on_progress()


def _leave_in_child() -> None:
    """A forked process, such as a DataLoader's worker, inherits hooks that it has no use for."""
    for session in list(_ACTIVE):
        session.remove()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_in_child)
