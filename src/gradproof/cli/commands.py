"""What the commands do. Each returns its exit code."""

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
from gradproof.report import Report, comparison_formats, formats, json_file

_DEMO = Path(__file__).parents[1] / "demo"


def show(options: Namespace, stdout: Stream, stderr: Stream) -> int:
    # The project's settings were applied when the report was made.
    settings = config.Settings().with_flags(options.select, options.ignore)
    output = Output(options, stdout, stderr)
    output.protect(options.report)
    try:
        piped = options.report == "-"
        content = sys.stdin.buffer.read() if piped else Path(options.report).read_bytes()
        if comparison_formats.is_comparison(data := json_file.parse(content)):
            comparison, root = comparison_formats.decode(data)
            return output.deliver_comparison(comparison, root or os.getcwd())
        report, root = json_file.report_from(data)
    except OSError as error:
        raise CommandError(f"cannot read {options.report}: {error.strerror}") from None
    except json_file.UnreadableReport as error:
        raise CommandError(f"cannot show {options.report}: {error}") from None
    root = root or os.getcwd()
    settings = settings.with_baseline(options.baseline, "--baseline", Path(root))
    return output.deliver(settings.apply(report), root)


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


def run(options: Namespace, stdout: Stream, stderr: Stream) -> int:
    from gradproof.cli.running import RunCommand  # the other commands start faster without it

    return RunCommand(options, stdout, stderr).run()


def compare(options: Namespace, stdout: Stream, stderr: Stream) -> int:
    from gradproof.cli.comparing import CompareCommand

    return CompareCommand(options, stdout, stderr).run()


COMMANDS = {"run": run, "compare": compare, "show": show, "rule": rule, "demo": demo}
