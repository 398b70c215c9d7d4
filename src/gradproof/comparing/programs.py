"""A program as the user names it, and one run of it."""

from __future__ import annotations

import os
import re
import shlex
import shutil
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from gradproof.comparing import records
from gradproof.comparing.task import Task
from gradproof.report.comparison import Comparison
from gradproof.runner import script
from gradproof.runner.callbacks import Callbacks
from gradproof.runner.errors import UsageError
from gradproof.runner.exchange import Plan
from gradproof.runner.script import Command, Script
from gradproof.runner.trials import run_trial


@dataclass(frozen=True)
class Program:
    name: str  # as the user wrote it
    target: Script | Command
    folder: str | None = None  # in which it runs
    sources: dict[str, bytes] = field(default_factory=dict)  # run in place of these files


class Inconclusive(Exception):
    """The comparison can't go on."""

    def __init__(self, message: str, advice: str | None = None, error: str | None = None) -> None:
        super().__init__(message)
        self.comparison = Comparison("inconclusive", message, advice=advice, script_error=error)


def program(text: str, argument: str) -> Program:
    """`text` is a script with its arguments, `-m` and a module, or any command."""
    try:
        words = [text] if os.path.exists(text) else shlex.split(text, posix=os.name != "nt")
    except ValueError as error:
        raise UsageError(f"{argument}: {text!r} can't be split into words: {error}") from None
    start = next((n for n, word in enumerate(words) if not re.match(r"\w+=", word)), len(words))
    start = 0 if os.path.exists(text) else start
    variables, is_module = words[:start], words[start : start + 1] == ["-m"]
    if not (words := words[start + is_module :]):
        raise UsageError(f"{argument}: name a script or a command")
    words = (
        ["sh", *words] if words[0].endswith(".sh") and not os.access(words[0], os.X_OK) else words
    )
    target = script.choose(words, is_module, may_be_command=True)
    if variables:
        python = [sys.executable, *["-m"] * is_module] if isinstance(target, Script) else []
        target = Command(["env", *variables, *python, *words])
    return Program(text, target)


def check(program: Program, argument: str) -> None:
    """Make sure that there is something to run."""
    try:
        program.target.check()
    except UsageError as error:
        raise UsageError(f"{argument}: {str(error).partition(': ')[2]}") from None


class Runner:
    """Runs programs silently, each into a new folder within `scratch`."""

    def __init__(
        self, scratch: str, callbacks: Callbacks, signalled: Callable[[], str | None]
    ) -> None:
        self._scratch, self._callbacks, self._signalled = scratch, callbacks, signalled

    def new_folder(self) -> str:
        return tempfile.mkdtemp(dir=self._scratch)

    def discard(self, folder: str | None) -> None:
        if folder is not None:
            shutil.rmtree(folder)

    def run(self, program: Program, side: str, purpose: str, steps: int, task: Task) -> records.Run:
        task = replace(task, folder=task.folder or self.new_folder())
        plan = Plan(steps, observer=task, scratch=self._scratch)
        plan = replace(plan, folder=program.folder, sources=program.sources)

        def show(text: str) -> None:
            self._callbacks.progress(f"{purpose}: {text}")

        show("starting")
        outcome = run_trial(
            program.target, plan, self._callbacks, self._signalled, on_progress=show
        )
        for record in outcome.records:
            if isinstance(error := record.result, OSError):
                advice = "set TMPDIR to a disk with room for the gradients of every step"
                raise Inconclusive(
                    f"{side}'s gradients could not be kept: {error.strerror}", advice
                )
            if error := error or (record.report and record.report.internal_error):
                raise RuntimeError(f"while {side} ran:\n{error}")
        run = records.read_run(task.folder)
        done = min(map(len, run.ranks), default=0)
        failure = outcome.failure or next((r.error for r in outcome.records if r.error), None)
        if outcome.interruption:
            raise Inconclusive(outcome.interruption)
        if failure and done < steps:
            advice = f"run `{program.name}` by itself, and fix that"
            raise Inconclusive(f"{side} failed in step {done + 1}", advice, failure)
        if not done:
            advice = f"`gradproof run` tells what is seen of {program.name}"
            raise Inconclusive(f"{side} ended without updating a weight", advice)
        return run
