"""The command line's grammar and its help."""

from __future__ import annotations

import argparse
import os
import re
from collections.abc import Sequence

from gradproof._version import __version__
from gradproof.config import DEFAULT_STEPS, suggestion
from gradproof.report.formats import FORMATS

_SUFFIXES = {".json": "json", ".sarif": "sarif", ".html": "html", ".htm": "html"}
_EXIT_CODES = (
    "Exit codes: 0 clean; 1 findings; 2 wrong usage, or gradproof failed; "
    "3 the script failed, or its training was not seen or was broken off."
)


def parse(argv: Sequence[str]) -> argparse.Namespace:
    parser, commands = _grammar()
    # torch.distributed.launch puts this before all else, and means it for the script.
    for_script = [word for word in argv[:1] if re.fullmatch(r"--local[-_]rank=\d+", word)]
    argv = argv[len(for_script) :]
    if argv and argv[0].endswith((".py", ".ipynb")):
        parser.error(f"a command comes first; did you mean `gradproof run {argv[0]}`?")
    options, unknown = parser.parse_known_args(argv)
    chosen = commands.get(options.command, parser)
    if unknown:
        flags = [flag for flag in chosen.format_help().split() if flag.startswith("--")]
        hint = suggestion(unknown[0], flags)
        chosen.error(f"unknown argument {unknown[0]}" + (f"; {hint}" if "?" in hint else ""))
    if options.command is None:
        parser.exit(2, parser.format_help())
    if options.command == "run":
        options.may_be_command = options.script[:1] == ["--"]
        options.script = options.script[options.may_be_command :]
        options.script[1:1] = for_script if options.script else []
        if not options.script:
            chosen.error(f"name the {'module' if options.module else 'script'} to run")
    if options.command != "rule" and options.output_format is None:
        suffix = os.path.splitext(options.output_file or "")[1].lower()
        options.output_format = _SUFFIXES.get(suffix, "full")
    return options


def _grammar() -> tuple[argparse.ArgumentParser, dict[str, argparse.ArgumentParser]]:
    """The main parser, and that of each command."""
    parser = argparse.ArgumentParser(
        prog="gradproof",
        description="Find the line where a PyTorch gradient broke.",
        epilog="Start with `gradproof demo`, then `gradproof run train.py`.",
        allow_abbrev=False,
    )
    parser.add_argument("-V", "--version", action="version", version=f"gradproof {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", title="commands")

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        description = f"{summary[0].upper()}{summary[1:]}."
        return commands.add_parser(name, help=summary, description=description, allow_abbrev=False)

    run = command("run", "watch the first steps of a training script, and report")
    _add_script(run)
    _add_programs(command("compare", "tell whether two programs train alike"))
    show = command("show", "render a saved JSON report in any format")
    show.add_argument("report", metavar="REPORT", help="the file, or - for standard input")
    for reporting in (run, show):
        _add_judging(reporting)
        _add_output(reporting)
        reporting.epilog = _EXIT_CODES
    rule = command("rule", "list the rules, or explain one")
    rule.add_argument("name", metavar="NAME", nargs="?", help="the rule to explain")
    _add_output(command("demo", "check a bundled faulty script, then its fix"))
    return parser, commands.choices


def _add_script(run: argparse.ArgumentParser) -> None:
    run.usage = "\n       ".join(
        f"%(prog)s [options] {what} [args ...]" for what in ("SCRIPT", "-m MODULE", "-- COMMAND")
    )
    run.add_argument(
        "script",
        metavar="SCRIPT [args ...]",
        nargs=argparse.REMAINDER,
        help="a Python file or a notebook, with its own options; after --, any command",
    )
    run.add_argument("-m", dest="module", action="store_true", help="run a module, as python -m")
    group = run.add_argument_group("watching")
    group.add_argument(
        "--steps",
        type=positive,
        metavar="N",
        help=f"optimizer steps to watch before stopping the script (default: {DEFAULT_STEPS})",
    )
    group.add_argument(
        "--keep-going", action="store_true", help="report, then let the script run on unwatched"
    )
    group.add_argument(
        "--guard", action="store_true", help="after those steps, check the whole run cheaply"
    )
    group.add_argument(
        "--fail-fast", action="store_true", help="guard, and stop the script at the first error"
    )
    group.add_argument(
        "--eager", action="store_true", help="turn torch.compile off, to see inside compiled code"
    )
    group.add_argument(
        "--prove",
        action="store_true",
        help="settle doubtful cuts by running the script again, with their values changed",
    )
    group.add_argument(
        "--terms", action="store_true", help="measure each term of the loss, on the last step"
    )
    group.add_argument(
        "--trials",
        action="store_true",
        help="run again with one thing changed, to see why it doesn't learn",
    )
    group = run.add_argument_group("fixing")
    group.add_argument(
        "--fix", action="store_true", help="make the mechanical edits that a second run proves"
    )
    group.add_argument(
        "--diff", action="store_true", help="print those edits as a patch, and change nothing"
    )
    group.add_argument(
        "--unsafe-fixes",
        action="store_true",
        help="also make edits that remove a detach()",
    )


def _add_programs(compare: argparse.ArgumentParser) -> None:
    forms = ("A B", "--rev REVISION PROGRAM", "--save FILE PROGRAM")
    compare.usage = "\n       ".join(f"%(prog)s [options] {form}" for form in forms)
    compare.epilog = (
        "Exit codes: 0 identical or round-off; 1 different; 2 wrong usage, or gradproof failed; "
        "3 inconclusive."
    )
    compare.add_argument(
        "programs",
        metavar="A B",
        nargs="+",
        help="each a script or a command, in quotes if it has arguments; A may be a recording",
    )
    compare.add_argument(
        "--steps", type=positive, metavar="N", help=f"steps to compare (default: {DEFAULT_STEPS})"
    )
    compare.add_argument(
        "--rev", metavar="REVISION", help="compare this git revision with the working tree"
    )
    compare.add_argument("--save", metavar="FILE", help="record the program, to compare with later")
    compare.add_argument("--exit-zero", action="store_true", help="exit with 0 if they differ")
    _add_output(compare)


def add_rule_flags(parser: argparse._ActionsContainer) -> None:
    for flag, text in (("--select", "report only these"), ("--ignore", "do not report these")):
        parser.add_argument(
            flag, type=_names, action="extend", metavar="RULES", help=f"{text} (comma-separated)"
        )


def _add_judging(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("findings")
    add_rule_flags(group)
    group.add_argument(
        "--baseline", metavar="REPORT", help="a saved JSON report, whose findings do not fail"
    )
    group.add_argument(
        "--explain",
        action="append",
        default=[],
        metavar="NAME",
        help="show the lines between this parameter and the loss",
    )
    group.add_argument("--exit-zero", action="store_true", help="exit with 0 despite findings")


def _add_output(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("output")
    group.add_argument(
        "--output-format",
        choices=FORMATS,
        metavar="FORMAT",
        help=f"{', '.join(FORMATS)} (default: by the output file's suffix, or full)",
    )
    group.add_argument("-o", "--output-file", metavar="FILE", help="write the report to this file")
    group.add_argument(
        "-v", "--verbose", action="store_true", help="also list notes, and more names and modules"
    )


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number of at least 1, not {text!r}")
    return int(text)


def _names(text: str) -> list[str]:
    if names := text.replace(",", " ").split():
        return names
    raise argparse.ArgumentTypeError("expected at least one rule")
