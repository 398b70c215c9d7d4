"""One watch: installs the hooks, contains their failures, and removes them."""

from __future__ import annotations

import os
import traceback
import weakref
from collections.abc import Callable

from gradproof import plugins
from gradproof._torch import private, readings
from gradproof.capture.backward import failures
from gradproof.capture.check import Check, Hook
from gradproof.capture.guard.monitor import Monitor
from gradproof.capture.hooks import cuda_graphs, engine, mixed_precision, stand_ins, wrappers
from gradproof.capture.hooks.aliases import Aliases
from gradproof.capture.hooks.compiled import Compiled
from gradproof.capture.hooks.context import Context, Options
from gradproof.capture.hooks.mode import Mode
from gradproof.capture.hooks.optimizers import AroundSteps, StepHooks
from gradproof.capture.hooks.unrecorded import WhileUnrecorded
from gradproof.capture.state.tensors import TraceTooLarge
from gradproof.source.tracebacks import format_without_us
from gradproof.trace.records import Trace
from gradproof.trace.training import Optimizer, union

_ACTIVE: weakref.WeakSet[Session] = weakref.WeakSet()


class Session:
    """Records into `trace` between `start` and `stop`. `failure` is our own traceback, if any."""

    def __init__(
        self, options: Options, on_progress: Callable[[], None], on_abort: Callable[[], None]
    ) -> None:
        self.trace = Trace(whole_script=options.whole_script)
        self.failure: str | None = None
        self._on_progress = on_progress
        self._on_abort = on_abort
        self.context = context = Context(self.trace, options, self._progressed, self._abort)
        self._mode = context.mode = Mode(context)
        steps = StepHooks(context)
        self._while_unrecorded = WhileUnrecorded(context)
        self._compiled = Compiled(context, options.eager)
        self._lasting: list[Hook] = [*self._compiled.patches(), *cuda_graphs.patches(context)]
        self.monitor = Monitor(context)
        checks = [self.monitor] * options.guard + [kind(context) for kind in all_checks()]
        for check in filter(lambda each: each.is_wanted(), checks):
            context.checks.add(check)
            context.patches += check.patches()  # first, so that they run inside our own
        context.patches += [
            *engine.patches(context, steps),
            *wrappers.patches(context),
            AroundSteps(steps.before, steps.after),
            self._while_unrecorded,
            *stand_ins.patches(context),
            *mixed_precision.patches(context, steps),
            *Aliases(context).patches(),
        ]

    @property
    def active(self) -> bool:
        return self.context.active

    def start(self) -> None:
        self.trace.unobserved.update(dict.fromkeys(private.MISSING))
        if private.CAN_WATCH:
            self.context.active = True
            _ACTIVE.add(self)
            self.context.patch()
            for hook in self._lasting:
                hook.apply()
            self.context.resume(True)

    def stop(self, has_failed: bool) -> None:
        if self.context.options.stops_program and not has_failed:
            self.context.checks.call("before_stop")
        self.context.checks.call("finish")
        self.context.safely(self.context.recorder.look_for_nan_loss)
        self.catch_up()
        self.remove()

    def stop_recording(self) -> None:
        """Stop recording operations, and leave the hooks to a guard's cheap checks."""
        self.context.is_unrecorded = self.context.recorder.has_looked_away = True
        self.context.pause()
        self._while_unrecorded.apply()

    def start_recording(self) -> None:
        self.context.is_unrecorded = False
        self._while_unrecorded.undo()
        self.context.recorder.registry.keep_only_leaves()
        self.context.resume(True)

    def start_afresh(self) -> None:
        """Forget the steps so far, which have been judged."""
        recorder = self.context.recorder
        for part in (
            self.monitor,
            self.trace,
            recorder.gradients,
            recorder.steps.weights,
            self.context.backwards,
        ):
            part.start_afresh()
        recorder.registry.free_dead_leaves()

    def catch_up(self) -> None:
        """Wait for the device, so that the trace holds all that has been measured."""
        self.context.safely(self.context.recorder.steps.weights.catch_up)
        self.context.safely(self.context.recorder.readings.deliver, True)

    def look_at(self, optimizers: list[Optimizer]) -> None:
        """Catch up, and see whether something else moves the leaves of these optimizers."""
        leaves = self.trace.each(union(optimizer.leaves for optimizer in optimizers))
        self.context.safely(self.context.recorder.steps.weights.look_for_updates, leaves)
        self.context.safely(self.context.recorder.readings.deliver, True)

    def crashed(self, error: Exception) -> None:
        """Keep the exception that ended the watched code."""
        self.trace.crash = format_without_us(error)
        site = self.context.recorder.sites.raised_at(error)
        if isinstance(error, RuntimeError):
            failures.note(self.context.recorder, error, site)
        if "Expected to have finished reduction" in str(error):
            self.trace.ddp_error_site = site

    def remove(self) -> None:
        context = self.context
        if context.active:
            context.active = False
            _ACTIVE.discard(self)
            context.unpatch()
            for hook in self._lasting:
                hook.undo()
            self._mode.retire()
            context.recorder.registry.clear()

    def _abort(self, error: Exception) -> None:
        if readings.is_device_error(error):  # the program's own, which it is about to meet
            self.trace.gave_up = "one of the program's kernels failed on the device"
            self.remove()
            return
        if isinstance(error, TraceTooLarge):
            self.trace.gave_up = str(error)
        else:
            self.failure = "".join(traceback.format_exception(error))
        self.trace.cut_short = True
        self.remove()
        self._on_abort()

    def _progressed(self) -> None:
        if self.active:
            self._compiled.presume_backward()
            self._on_progress()


def all_checks() -> list[type[Check]]:
    return [kind for module in plugins.modules("measure") for kind in module.CHECKS]


def _leave_in_child() -> None:
    """A forked process, such as a DataLoader's worker, inherits hooks that it has no use for."""
    for session in list(_ACTIVE):
        session.remove()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_in_child)
