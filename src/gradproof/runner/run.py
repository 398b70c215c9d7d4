"""`gradproof run`: watch a script for its first steps, stop it, and hand over the report."""

from __future__ import annotations

import _thread
import os
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from gradproof._torch.patches import OnImport
from gradproof.config import Settings
from gradproof.report import Report
from gradproof.runner.ranks import Ranks
from gradproof.runner.script import Script, UsageError
from gradproof.source.tracebacks import format_without_us

if TYPE_CHECKING:
    from gradproof.watcher import Watcher

__all__ = ["UsageError", "run"]

_INTERRUPTS = 3  # a script that swallows this many is ended by force


class Stop(KeyboardInterrupt):
    """Raised in the script once enough has been seen."""


def run(
    target: str,
    args: list[str],
    *,
    module: bool = False,
    steps: int = 10,
    settings: Settings | None = None,
    keep_going: bool = False,
    eager: bool = False,
    prove: bool = False,
    on_report: Callable[[Report], int | None],
    on_progress: Callable[[str], None] | None = None,
) -> None:
    """Run a script as `python` would.

    `on_report` may return an exit code. It is called a second time if the script fails after it.
    """
    script = Script(target, tuple(args), module)
    script.prepare()
    on_progress = on_progress or (lambda _: None)
    _Run(script, steps, settings, keep_going, eager, prove, on_report, on_progress).run()


@dataclass
class _Run:
    script: Script
    steps: int
    settings: Settings | None
    keep_going: bool
    eager: bool
    prove: bool
    on_report: Callable[[Report], int | None]
    on_progress: Callable[[str], None]
    ranks: Ranks = field(default_factory=Ranks)
    watcher: Watcher | None = None
    running: bool = False
    interrupts: int = 0
    insisting: Any = None  # the hook that interrupts again
    delivered: Report | None = None

    def run(self) -> None:
        # Scripts set variables such as OMP_NUM_THREADS before they import torch, so we wait.
        waiting = OnImport("torch", lambda _: self._watch())
        pid, error = os.getpid(), None
        self.running = True
        try:
            self.script.run()
            _join_threads()
        except BaseException as raised:
            if os.getpid() != pid:  # the script forked, and this is its child leaving
                raise
            error = raised
        self.running = False
        waiting.cancel()
        if self.insisting is not None:
            self.insisting.remove()
        failure = error if _is_failure(error) and not self.interrupts else None
        report = Report(unobserved=["everything: the script never imported torch"])
        if self.watcher is not None:
            self.watcher._trace.cut_short |= error is not None
            self.watcher.stop(failure)
            report = self.watcher.report
        trouble = None if failure is None else _describe(failure)
        if self.delivered is None:
            self._deliver(replace(report, script_error=trouble))
        elif trouble is not None:
            self.on_report(replace(self.delivered, script_error=trouble))

    def _watch(self) -> None:
        from gradproof.watcher import Watcher

        self.watcher = Watcher(
            self.steps, self._stepped, self._watched, eager=self.eager, settings=self.settings
        )
        self.watcher._trace.whole_script = True
        self.watcher._ends_program = not self.keep_going
        self.watcher.start()

    def _stepped(self, step: int) -> None:
        self.ranks.look_around()
        if self.ranks.rank == 0:
            self.on_progress(f"step {step} of {self.steps}")

    def _watched(self, report: Report) -> None:
        """Watching has ended. If the script is still running, that was our doing."""
        if not self.running:
            return
        if self.keep_going:
            self._deliver(report)
        elif report.internal_error is None:
            from torch.optim.optimizer import register_optimizer_step_pre_hook

            self.insisting = register_optimizer_step_pre_hook(lambda *_: self._interrupt(report))
            self._interrupt(report)

    def _interrupt(self, report: Report) -> None:
        self.interrupts += 1
        if self.interrupts > _INTERRUPTS:
            code = self._deliver(report)
            sys.stdout.flush()
            os._exit(code or 0)
        if threading.current_thread() is not threading.main_thread():
            previous = threading.excepthook
            threading.excepthook = lambda hook: None if hook.exc_type is Stop else previous(hook)
            _thread.interrupt_main()
        raise Stop

    def _deliver(self, report: Report) -> int | None:
        if self.prove and self.ranks.size > 1:
            note = "doubtful cuts: --prove can't run a job of several processes again"
            report = replace(report, unobserved=[*report.unobserved, note])
        elif self.prove and self.watcher is not None:
            from gradproof.runner.prove import prove

            report = prove(report, self.watcher._trace, self.script, self.on_progress)
        self.delivered = self.ranks.merge(report)
        return self.on_report(self.delivered) if self.ranks.reports else None


def _is_failure(error: BaseException | None) -> bool:
    if isinstance(error, SystemExit):
        return error.code not in (None, 0)
    return error is not None and not isinstance(error, KeyboardInterrupt)


def _describe(error: BaseException) -> str:
    if isinstance(error, SystemExit):
        return f"SystemExit: {error.code}\n"
    return format_without_us(error)


def _join_threads() -> None:
    """Python waits for the script's threads before it exits, and they may be the ones training."""
    for thread in threading.enumerate():
        target = getattr(thread, "_target", None) or type(thread)
        is_idle_pool = getattr(target, "__module__", "").startswith("concurrent.")
        if not (thread.daemon or is_idle_pool or thread is threading.current_thread()):
            thread.join()
