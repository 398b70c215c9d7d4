"""What `run`, `show`, `rule` and `demo` do. Each returns its exit code."""

from __future__ import annotations

import os
import shutil
import sys
import tempfile
from argparse import Namespace
from pathlib import Path

from rich.text import Text

from gradproof import config
from gradproof.cli.output import CommandError, Output, Stream
from gradproof.report import Report, formats, json_file, wording

_EXIT_CODES = {
    "clean": 0,
    "findings": 1,
    "internal-error": 2,
    "script-failed": 3,
    "incomplete": 3,
    "nothing-watched": 3,
}
_DEMO = Path(__file__).parents[1] / "demo"


def run(options: Namespace, stdout: Stream, stderr: Stream) -> int:
    from gradproof.runner import run, script
    from gradproof.runner.exchange import Plan
    from gradproof.runner.files.store import left_behind
    from gradproof.runner.ranks import Ranks

    root, name = os.getcwd(), options.script[0]
    target = script.choose(options.script, options.module, options.may_be_command)
    is_file = isinstance(target, script.Script) and not target.module
    near = [Path(name), Path(root)] if is_file else [Path(root)]
    settings = config.load(*near).with_flags(options.select, options.ignore)
    plan = Plan(
        steps=options.steps or settings.steps or config.DEFAULT_STEPS,
        settings=settings,
        keep_going=options.keep_going,
        eager=options.eager,
        prove=options.prove,
    )
    ranks = Ranks(name)
    output = Output(options, stdout, stderr)
    for word in [name] if isinstance(target, script.Script) else options.script:
        output.protect(word)
    target.check()
    output.divert_script()
    if ranks.rank == 0:
        output.remove_older()
        for folder in left_behind(root):
            stderr.say(f"another run, killed or still going, has set originals aside in {folder}")
        if stderr.screen.width:
            stderr.say(f"watching {name} for up to {wording.count(plan.steps, 'step')}")

    def deliver(report: Report) -> int:
        if ranks.rank != 0:  # it could not reach rank 0, and must not write over its report
            output.rename_for(ranks.rank)
        try:
            if output.is_for_reading and options.output_format == "full":
                stdout.write("\n")
            return _deliver(settings.apply(report), root, options, output)
        except CommandError as error:  # the script may still run, and other ranks wait for a code
            stderr.error(str(error))
            return 2

    return run.run(target, plan, run.Audience(deliver, stderr.progress, stderr.error), ranks)


def show(options: Namespace, stdout: Stream, stderr: Stream) -> int:
    # The project's settings were applied when the report was made.
    settings = config.Settings().with_flags(options.select, options.ignore)
    output = Output(options, stdout, stderr)
    output.protect(options.report)
    try:
        piped = options.report == "-"
        content = sys.stdin.buffer.read() if piped else Path(options.report).read_bytes()
        report, root = json_file.loads(content)
    except OSError as error:
        raise CommandError(f"cannot read {options.report}: {error.strerror}") from None
    except json_file.UnreadableReport as error:
        raise CommandError(f"cannot show {options.report}: {error}") from None
    return _deliver(settings.apply(report), root or os.getcwd(), options, output)


def rule(options: Namespace, stdout: Stream, stderr: Stream) -> int:
    from gradproof.analysis.rules import RULES

    screen = stdout.screen
    if options.name is None:
        width = max(map(len, RULES)) + 2
        for name, known in RULES.items():
            stdout.show(screen.wrap(screen.text(name.ljust(width), "bold"), Text(known.summary)))
        return 0
    if options.name not in RULES:
        hint = config.suggestion(options.name, RULES)
        raise CommandError(f"there is no rule {options.name!r}; {hint}")
    stdout.write(screen.markdown(f"# {options.name}\n\n{RULES[options.name].doc.strip()}\n"))
    return 0


def demo(options: Namespace, stdout: Stream, stderr: Stream) -> int:
    """A file or a machine format gets the faulty script's report."""
    import torch  # noqa: F401 (once, for both scripts)

    from gradproof.runner import run
    from gradproof.runner.exchange import Plan
    from gradproof.runner.script import Script

    output = Output(options, stdout, stderr)
    output.divert_script()
    stream, screen = output.commentary, output.commentary.screen

    def check(script: str, story: str) -> Report:
        stream.show(screen.wrap(Text(), screen.text(story, "dim")))
        stream.show([screen.text(f"$ gradproof run {script}", "bold"), Text()])
        return run.report_on(Script(shutil.copy(_DEMO / script, folder)), Plan())

    # The scripts run from a copy, because installed files count as library code.
    with tempfile.TemporaryDirectory() as temporary:
        folder = os.path.realpath(temporary)
        faulty = check("faulty.py", "This autoencoder trains without an error, and its loss falls.")
        output.write(faulty, folder)
        stream.write("\n")
        fixed = check("fixed.py", "The same script, with that one line changed.")
        format = options.output_format if output.is_for_reading else "full"
        stream.write(formats.document(fixed, format, folder, screen, verbose=options.verbose))
    if (faulty.status, fixed.status) != ("findings", "clean"):
        raise CommandError("the demo should have found a fault, and then none")
    return 0


def _deliver(report: Report, root: str, options: Namespace, output: Output) -> int:
    output.write(report, root)
    stream = output.commentary
    for name in options.explain:
        try:
            path = report.path(name)
        except ValueError as error:
            raise CommandError(f"--explain: {str(error).removeprefix('name: ')}") from None
        stream.write(f"\n{formats.path_text(path, stream.screen, root)}\n")
    if options.exit_zero and report.status == "findings":
        is_whole = report.script_error is None and report.incomplete is None
        return 0 if is_whole else _EXIT_CODES["script-failed"]
    return _EXIT_CODES[report.status]


COMMANDS = {"run": run, "show": show, "rule": rule, "demo": demo}
