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
from gradproof.capture.hooks import cuda_graphs, mixed_precision, stand_ins, wrappers
from gradproof.capture.hooks.aliases import Aliases
from gradproof.capture.hooks.compiled import Compiled
from gradproof.capture.hooks.context import Context, Options
from gradproof.capture.hooks.derivatives import Derivatives
from gradproof.capture.hooks.mode import Mode
from gradproof.capture.hooks.optimizers import AroundSteps, StepHooks
from gradproof.capture.hooks.recomputation import Recomputation
from gradproof.capture.hooks.terms import TermMeter
from gradproof.capture.hooks.unrecorded import WhileUnrecorded
from gradproof.capture.ranks.data_parallel import DataParallel
from gradproof.capture.ranks.looks import Looks
from gradproof.capture.state.tensors import TraceTooLarge
from gradproof.config import Settings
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
        self.derivatives = Derivatives(context)
        replicas = DataParallel(context)
        looks = Looks(context, replicas)
        self._while_unrecorded = WhileUnrecorded(context)
        context.patches = [
            AroundSteps(looks.before, looks.after),  # before `steps`, which may end the watch
            *wrappers.patches(context, steps, self.derivatives),
            AroundSteps(steps.before, steps.after),
            self._while_unrecorded,
            *stand_ins.patches(context),
            *mixed_precision.patches(context, steps),
            Recomputation(context),
            *replicas.patches(),
            *Aliases(context, self.derivatives).patches(),
        ]
        self._compiled = Compiled(context, options.eager)
        self._lasting: list[Hook] = [self._compiled, *cuda_graphs.patches(context)]
        self._terms: TermMeter | None = None
        if options.terms and options.steps and private.CAN_WATCH:
            self._terms = TermMeter(context, options.steps)
        for kind in all_checks():
            if _is_wanted(kind, options.settings):
                context.checks.add(check := kind(context))
                context.patches += check.patches()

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
            self.context.safely(self.derivatives.finish)
            self.context.checks.call("before_stop")
        self.context.checks.call("finish")
        self.context.safely(self.context.recorder.look_for_nan_loss)
        self.catch_up()
        if self._terms is not None:
            self.context.safely(self._terms.finish)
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
            private.MET_HOOKS.discard(context)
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


def _is_wanted(kind: type[Check], settings: Settings) -> bool:
    rules = set(kind.rules) - settings.ignore
    return not kind.rules or bool(rules if settings.select is None else rules & settings.select)


def _leave_in_child() -> None:
    """A forked process, such as a DataLoader's worker, inherits hooks that it has no use for."""
    for session in list(_ACTIVE):
        session.remove()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_in_child)
