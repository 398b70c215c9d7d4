"""What `run`, `show`, `rule` and `demo` do. Each returns its exit code."""

from __future__ import annotations

import os
import shutil
import sys
import tempfile
import traceback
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
    target, *arguments = options.script
    root = os.getcwd()
    near = [] if options.module else [Path(target)]
    settings = config.load(*near, Path(root)).with_flags(options.select, options.ignore)
    steps = options.steps or settings.steps or config.DEFAULT_STEPS
    output = Output(options, stdout, stderr)
    output.protect(target)
    output.divert_script()
    if stderr.screen.width and os.environ.get("RANK", "0") == "0":
        stderr.say(f"watching {target} for up to {wording.count(steps, 'step')}")
    code = 0  # what the processes of a torchrun that get no report exit with

    def on_report(report: Report) -> int:
        """Returns the exit code, for a runner that has to end the script by force."""
        nonlocal code
        # With --keep-going this runs inside the user's training loop, so it must not raise.
        try:
            if output.is_for_reading and options.output_format == "full":
                stdout.write("\n")
            code = _deliver(settings.apply(report), root, options, output)
        except CommandError as error:
            stderr.error(str(error))
            code = 2
        except Exception:
            stderr.write(traceback.format_exc())
            code = 2
        return code

    from gradproof.runner import run

    try:
        run.run(
            target,
            arguments,
            module=options.module,
            steps=steps,
            settings=settings,
            keep_going=options.keep_going,
            eager=options.eager,
            prove=options.prove,
            on_report=on_report,
            on_progress=stderr.progress,
        )
    except run.UsageError as error:
        raise CommandError(str(error)) from None
    return code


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
    output = Output(options, stdout, stderr)
    output.divert_script()
    stream, screen = output.commentary, output.commentary.screen

    def check(script: str, story: str) -> Report:
        stream.show(screen.wrap(Text(), screen.text(story, "dim")))
        stream.show([screen.text(f"$ gradproof run {script}", "bold"), Text()])
        from gradproof.runner import run

        reports: list[Report] = []
        run.run(shutil.copy(_DEMO / script, folder), [], on_report=reports.append)
        return reports[0]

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
        return 0 if report.script_error is None else _EXIT_CODES["script-failed"]
    return _EXIT_CODES[report.status]


COMMANDS = {"run": run, "show": show, "rule": rule, "demo": demo}
