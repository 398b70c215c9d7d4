"""`gradproof run`: from the flags to a plan, and from the runner's results to the screen."""

from __future__ import annotations

import contextlib
import os
from argparse import Namespace
from dataclasses import replace
from pathlib import Path

from gradproof import config
from gradproof.cli.output import CommandError, Output, Stream
from gradproof.report import Finding, Report, wording
from gradproof.report.paths import shorten
from gradproof.runner import fix, run, script
from gradproof.runner.callbacks import Callbacks
from gradproof.runner.draft import Unfit
from gradproof.runner.exchange import Plan
from gradproof.runner.files import store
from gradproof.runner.ranks import Ranks


class RunCommand:
    """Creating it checks the usage. Nothing has started by then."""

    def __init__(self, options: Namespace, stdout: Stream, stderr: Stream) -> None:
        self._options, self._stdout, self._stderr = options, stdout, stderr
        self._root, name = os.getcwd(), options.script[0]
        self._target = script.choose(options.script, options.module, options.may_be_command)
        is_script = isinstance(self._target, script.Script)
        near = [Path(name), Path()] if is_script and not options.module else [Path()]
        settings = config.load(*near).with_flags(options.select, options.ignore)
        self._plan = _plan(options, settings.with_baseline(options.baseline, "--baseline"))
        self._ranks = Ranks(name)
        self._lost: list[str] = []
        self._fixes = options.fix or options.diff
        if options.unsafe_fixes and not self._fixes:
            raise CommandError("--unsafe-fixes goes with --fix or --diff")
        if self._fixes and self._ranks.is_one_of_many:
            raise CommandError(
                "--fix and --diff have to start every rank: put the launcher after `--`"
            )
        if options.trials and self._ranks.is_one_of_many:
            raise CommandError("--trials has to start every rank: put the launcher after `--`")
        self._output = Output(options, stderr if options.diff else stdout, stderr)
        for word in [name] if is_script else options.script:
            self._output.protect(word)
        self._target.check()

    def run(self) -> int:
        stderr, plan = self._stderr, self._plan
        self._output.divert_script()
        if self._ranks.rank == 0:
            baseline = plan.settings.baseline
            self._output.remove_older(baseline.file if baseline else None)
            store.prune(self._root, stderr.say)
            if stderr.screen.width:
                span = "to its end" if plan.guard else f"for {wording.count(plan.steps, 'step')}"
                stderr.say(f"watching {self._options.script[0]} {span}")
        callbacks = Callbacks(
            self._deliver, stderr.progress, stderr.say, self._lost.append, self._update
        )
        if self._fixes:
            return self._fix(fix.repair(self._target, plan, callbacks, self._options.unsafe_fixes))
        return run.run(self._target, plan, callbacks, self._ranks)

    def _deliver(self, report: Report) -> int:
        output = self._own_output()
        try:
            if output.is_for_reading and self._options.output_format == "full":
                output.commentary.write("\n")
            report = replace(report, not_restored=list(dict.fromkeys(self._lost)))
            return output.deliver(self._plan.settings.apply(report), self._root)
        except CommandError as error:  # the script may still run, and other ranks wait for a code
            self._stderr.error(str(error))
            return 2

    def _update(self, report: Report) -> None:
        try:
            self._own_output().update(self._plan.settings.apply(report), self._root)
        except CommandError as error:
            self._stderr.error(str(error))

    def _own_output(self) -> Output:
        if self._ranks.rank != 0:  # it could not reach rank 0, and must not write over its report
            self._output.rename_for(self._ranks.rank)
        return self._output

    def _fix(self, repair: fix.Repair) -> int:
        stream, draft = self._output.commentary, repair.last.draft
        for finding, reason in repair.refused:
            stream.say(f"did not fix {self._named(finding)}: {reason}")
        if self._options.diff:
            code = self._deliver(repair.first.report)
            self._stdout.write_bytes(self._withheld(repair) + draft.patch(self._root))
            return code
        try:
            draft.save()
        except Unfit as reason:
            self._deliver(repair.first.report)
            raise CommandError(f"--fix: {reason}") from None
        for finding in repair.last.fixed:
            stream.say(f"fixed {self._named(finding)}: {finding.fix}")
        return self._deliver(repair.last.report)

    def _withheld(self, repair: fix.Repair) -> bytes:
        """The unsafe edits, as comments that `git apply` and `patch` pass over."""
        lines = []
        for finding in () if self._options.unsafe_fixes else repair.first.report.findings:
            if finding.fails and finding.fix_is_unsafe:
                with contextlib.suppress(Unfit):
                    patch = repair.first.draft.edited(finding.edits).patch(self._root)
                    lines += [
                        b"Not tried, and left out without --unsafe-fixes:",
                        *patch.splitlines(),
                    ]
        return b"".join(b"# " + line + b"\n" for line in lines)

    def _named(self, finding: Finding) -> str:
        return f"{finding.rule} at {wording.place(shorten(finding.location, self._root))}"


def _plan(options: Namespace, settings: config.Settings) -> Plan:
    guard = options.guard or options.fail_fast
    goes_on = "--fail-fast" if options.fail_fast else "--guard" if guard else "--keep-going"
    if (guard or options.keep_going) and (options.fix or options.diff):
        raise CommandError(f"--fix and --diff run only the first steps: drop {goes_on}")
    if guard and options.prove:
        raise CommandError(f"--prove settles the cuts of the first steps: drop {goes_on}")
    if options.trials and (guard or options.keep_going or options.fix or options.diff):
        flag = "--fix" if options.fix else "--diff" if options.diff else goes_on
        raise CommandError(f"--trials makes short runs of its own: drop {flag}")
    return Plan(
        steps=options.steps or settings.steps or config.DEFAULT_STEPS,
        settings=settings,
        keep_going=options.keep_going or guard,
        guard=guard,
        fail_fast=options.fail_fast,
        eager=options.eager,
        prove=options.prove,
        terms=options.terms,
        trials=options.trials,
    )
