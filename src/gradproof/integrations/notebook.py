"""`%load_ext gradproof`, then `%%gradproof` at the top of a cell."""

from __future__ import annotations

import argparse
import ast
import re
from dataclasses import dataclass
from types import CodeType
from typing import Any, NoReturn

from IPython.core.error import UsageError
from IPython.display import display

from gradproof import config
from gradproof.cli.arguments import add_rule_flags, positive
from gradproof.guardian import Guard
from gradproof.report.wording import without_traceback
from gradproof.watcher import Options, Watcher

__all__ = ["load_ipython_extension"]

_NOT_IN_A_CELL = [
    ("--trials --prove", "runs the whole program again"),
    ("--terms --eager --fail-fast", "could change what the cell computes"),
    ("-o --output-file --output-format --baseline --exit-zero", "is for a run with an exit code"),
]
_TIME_MAGIC = re.compile(r"\s*%%time\b(.*)\n")


class _Parser(argparse.ArgumentParser):
    """Reports a bad option as IPython's own magics do."""

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"%%gradproof: {message}")


@dataclass(frozen=True)
class _Cell:
    """A cell's compiled body."""

    statements: CodeType
    result: CodeType  # the last expression, whose value a notebook shows

    def run(self, shell: Any) -> Any:
        __tracebackhide__ = True  # IPython leaves such frames out of the cell's traceback
        exec(self.statements, shell.user_global_ns, shell.user_ns)
        return eval(self.result, shell.user_global_ns, shell.user_ns)


def load_ipython_extension(shell: Any) -> None:
    def gradproof(line: str, cell: str) -> Any:
        """Run the cell, watch its gradients, and display the report.

        %%gradproof [--steps N] [--guard] [--select RULES] [--ignore RULES] [--report NAME]

        With --steps, watching ends after N optimizer steps and the cell runs on at full speed.
        With --guard, the rest of the cell is checked cheaply.
        With --report, the report is also kept in the variable NAME.
        """
        options = _parse(line)
        try:
            settings = config.load().with_flags(options.select, options.ignore)
        except config.SettingsError as error:
            raise UsageError(f"%%gradproof: {error}") from None
        timing = _TIME_MAGIC.match(cell)
        above = _lines_above(shell, cell) + (timing[0].count("\n") if timing else 0)
        code = _compile(shell, cell[timing.end() :] if timing else cell, above)

        def show(report: Any) -> None:
            report = without_traceback(report)
            if options.report:
                shell.user_ns[options.report] = report
            display(report)

        __tracebackhide__ = True
        kind = Guard if options.guard else Watcher
        with kind(Options(options.steps or settings.steps, settings), on_report=show):
            if not timing:
                return code.run(shell)
            # Given the body as text, %%time would compile it with no source to point at.
            names = {"code": code, "shell": shell}
            return shell.find_cell_magic("time")(timing[1].strip(), "code.run(shell)", names)

    shell.register_magic_function(gradproof, "cell")


def _parse(line: str) -> argparse.Namespace:
    parser = _Parser(add_help=False, allow_abbrev=False)
    parser.add_argument("--steps", type=positive)
    parser.add_argument("--guard", action="store_true")
    parser.add_argument("--report")
    add_rule_flags(parser)
    words = line.partition("#")[0].split()
    for flag in (word.partition("=")[0] for word in words):
        if reason := next((why for flags, why in _NOT_IN_A_CELL if flag in flags.split()), None):
            parser.error(f"{flag} {reason}; use `gradproof run {flag} NOTEBOOK.ipynb`")
    if {"--fix", "--diff", "--keep-going"} & set(words):
        parser.error("a cell is never edited or stopped: drop --fix, --diff and --keep-going")
    options = parser.parse_args(words)
    if options.report is not None and not options.report.isidentifier():
        parser.error(f"--report: {options.report!r} is not a variable name")
    return options


def _lines_above(shell: Any, cell: str) -> int:
    """How many lines the editor shows above the body: our own, and any magics around it."""
    typed: str = shell.history_manager.input_hist_raw[-1]
    return typed.count("\n", 0, max(typed.rfind(cell.rstrip()), 0)) or 1


def _compile(shell: Any, body: str, lines_above: int) -> _Cell:
    """Compile the body under the cell's own number, with the lines that the editor shows."""
    blank_lines = body.count("\n", 0, len(body) - len(body.lstrip()))  # IPython drops these
    source = "\n" * (lines_above + blank_lines) + shell.transform_cell(body)
    number = len(shell.history_manager.input_hist_raw) - 1
    # A kernel names the file after `raw_code`. The number keeps two runs of one cell apart.
    file = shell.compile.cache(source, number, raw_code=f"{source}#{number}")
    module = shell.transform_ast(shell.compile.ast_parse(source, file))
    result = ast.parse("None", mode="eval")
    has_result = module.body and isinstance(module.body[-1], ast.Expr)
    if has_result and not shell.displayhook.semicolon_at_end_of_expression(source):
        result = ast.Expression(module.body.pop().value)
    return _Cell(shell.compile(module, file, "exec"), shell.compile(result, file, "eval"))
