"""`%load_ext gradproof`, then `%%gradproof` at the top of a cell."""

from __future__ import annotations

import argparse
import ast
from dataclasses import dataclass
from types import CodeType
from typing import Any, NoReturn

from IPython.core.error import UsageError
from IPython.display import display

from gradproof import config
from gradproof.cli.arguments import add_rule_flags, positive
from gradproof.report.wording import without_traceback
from gradproof.watcher import Watcher

__all__ = ["load_ipython_extension"]


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"%%gradproof: {message}")


@dataclass(frozen=True)
class _Cell:
    statements: CodeType
    result: CodeType  # the last expression, whose value a notebook shows


def load_ipython_extension(shell: Any) -> None:
    def gradproof(line: str, cell: str) -> Any:
        """Run the cell, watch its gradients, and display the report.

        %%gradproof [--steps N] [--select RULES] [--ignore RULES] [--report NAME]

        With --steps, watching ends after N optimizer steps and the cell runs on at full speed.
        With --report, the report is also kept in the variable NAME.
        """
        options = _parse(line)
        try:
            settings = config.load().with_flags(options.select, options.ignore)
        except config.SettingsError as error:
            raise UsageError(f"%%gradproof: {error}") from None
        code = _compile(shell, line, cell)

        def show(report: Any) -> None:
            report = without_traceback(report)
            if options.report:
                shell.user_ns[options.report] = report
            display(report)

        __tracebackhide__ = True  # IPython leaves such frames out of the cell's traceback
        with Watcher(options.steps or settings.steps, on_report=show, settings=settings):
            exec(code.statements, shell.user_global_ns, shell.user_ns)
            return eval(code.result, shell.user_global_ns, shell.user_ns)

    shell.register_magic_function(gradproof, "cell")


def _parse(line: str) -> argparse.Namespace:
    parser = _Parser(add_help=False, allow_abbrev=False)
    parser.add_argument("--steps", type=positive)
    parser.add_argument("--report")
    add_rule_flags(parser)
    options = parser.parse_args(line.partition("#")[0].split())
    if options.report is not None and not options.report.isidentifier():
        parser.error(f"--report: {options.report!r} is not a variable name")
    return options


def _compile(shell: Any, line: str, cell: str) -> _Cell:
    """Compile the body under the cell's own number, with the lines that the editor shows."""
    source = shell.transform_cell(f"# %%gradproof {line}\n{cell}")
    number = len(shell.history_manager.input_hist_raw) - 1
    # A kernel names the file after `raw_code`. The number keeps two runs of one cell apart.
    file = shell.compile.cache(source, number, raw_code=f"{source}#{number}")
    module = shell.transform_ast(shell.compile.ast_parse(source, file))
    has_result = module.body and isinstance(module.body[-1], ast.Expr)
    result = (
        ast.Expression(module.body.pop().value) if has_result else ast.parse("None", mode="eval")
    )
    return _Cell(shell.compile(module, file, "exec"), shell.compile(result, file, "eval"))
