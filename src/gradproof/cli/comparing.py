"""`gradproof compare`: from the arguments to two programs, and from the verdict to the screen."""

from __future__ import annotations

import os
import tempfile
from argparse import Namespace
from contextlib import ExitStack, chdir
from dataclasses import replace
from pathlib import Path

from gradproof.cli.output import CommandError, Output, Stream, writable
from gradproof.comparing import procedure, programs, recording
from gradproof.comparing.programs import Inconclusive, Program, Runner
from gradproof.comparing.recording import Recording
from gradproof.comparing.revisions import Revision
from gradproof.config import DEFAULT_STEPS
from gradproof.report import wording
from gradproof.report.comparison import Comparison
from gradproof.runner import signals
from gradproof.runner.callbacks import Callbacks
from gradproof.runner.files import store
from gradproof.runner.files.atomic import replace_file
from gradproof.runner.script import Command


class CompareCommand:
    """Creating it checks the usage. Nothing has started by then."""

    def __init__(self, options: Namespace, stdout: Stream, stderr: Stream) -> None:
        self._options, self._stderr, self._root = options, stderr, os.getcwd()
        self._output = Output(options, stdout, stderr)
        if options.save and options.rev:
            raise CommandError("--save records the working tree: drop --rev")
        if len(options.programs) != (1 if options.save or options.rev else 2):
            wanted = "one program" if options.save or options.rev else "two programs"
            raise CommandError(f'expected {wanted}; quote one with arguments: "train.py --tiny"')
        first, last = options.programs[0], options.programs[-1]
        if recording.is_recording(last):
            raise CommandError(f"{last} is a recording: it goes first, before a program")
        self._b = self._program(last, "B" if len(options.programs) == 2 else "PROGRAM")
        self._a: Program | Recording = self._b
        if recording.is_recording(first):
            self._output.protect(first)
            self._a = replace(recording.load(first), name=first)
        elif len(options.programs) == 2:
            self._a = self._program(first, "A")
        self._steps = options.steps or DEFAULT_STEPS
        if isinstance(self._a, Recording):
            self._steps = options.steps or self._a.steps
            if self._steps > self._a.steps:
                raise CommandError(f"--steps: {first} holds only {self._a.steps}")
        self._saved = _recording_file(options.save) if options.save else None
        self._lost: list[str] = []

    def _program(self, text: str, argument: str) -> Program:
        program = programs.program(text, argument)
        programs.check(program, argument)
        target = program.target
        for word in target.words if isinstance(target, Command) else [target.target, *target.args]:
            self._output.protect(word)
        return program

    def run(self) -> int:
        stderr = self._stderr
        self._output.remove_older(None)
        store.prune(self._root, stderr.say)
        heard: list[int] = []
        callbacks = Callbacks(lambda _: 0, stderr.progress, stderr.say, self._lost.append)
        with ExitStack() as stack:
            stack.enter_context(signals.catching(heard.append, only=signals.ENDING))
            scratch, tree = (
                os.path.realpath(stack.enter_context(tempfile.TemporaryDirectory("", "gradproof-")))
                for _ in range(2)
            )
            runner = Runner(
                scratch, callbacks, lambda: signals.name_of(heard[0]) if heard else None
            )
            comparison = (
                self._save(self._saved, runner) if self._saved else self._compare(runner, tree)
            )
        if comparison is None:
            return 0
        comparison = replace(comparison, not_restored=list(dict.fromkeys(self._lost)))
        return self._output.deliver_comparison(comparison, self._root)

    def _compare(self, runner: Runner, tree: str) -> Comparison:
        if not self._options.rev:
            return procedure.compare(self._a, self._b, self._steps, runner)
        revision = Revision(self._options.rev, tree)
        a = revision.of(self._b)
        with chdir(a.folder or "."):
            programs.check(a, f"--rev {self._options.rev}")
        comparison = procedure.compare(a, self._b, self._steps, runner)
        lines = [replace(ln, location=revision.in_checkout(ln.location)) for ln in comparison.lines]
        return replace(comparison, lines=lines)

    def _save(self, file: Path, runner: Runner) -> Comparison | None:
        """Returns a comparison only to say why nothing was saved."""
        try:
            recorded = procedure.record(self._b, self._steps, runner)
            replace_file(file, recording.dumps(recorded))
        except Inconclusive as reason:
            return replace(reason.comparison, a=self._b.name)
        except OSError as error:
            raise CommandError(f"could not write {self._options.save}: {error.strerror}") from None
        steps = wording.count(len(recorded.run.steps), "step")
        self._stderr.say(f"saved {steps} of {self._b.name} in {self._options.save}")
        if self._lost:
            raise CommandError(f"could not put back: {'; '.join(self._lost)}")
        return None


def _recording_file(name: str) -> Path:
    """`--save train.py golden.gp` must not cost the script."""
    file = writable(name, "--save")
    if file.exists() and file.stat().st_size and not recording.was_saved_by_us(file):
        raise CommandError(f"--save would overwrite {name}, which is not a recording")
    return file
