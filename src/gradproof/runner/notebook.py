"""Runs a notebook's cells in this process, under IPython. The file itself is only read."""

from __future__ import annotations

import importlib.util
import os
import re
from pathlib import Path
from typing import Any

from gradproof.runner.errors import UsageError

# These only wrap their cell, and would run it under another name, with other line numbers.
_WRAPPING_MAGIC = re.compile(r"\A(\s*)(%%(?:time|gradproof)\b|%%capture[ \t]*$)", re.MULTILINE)


def cells(path: str) -> dict[int, str]:
    """The code cells by their number. All cells count, from 1."""
    if not all(map(importlib.util.find_spec, ("nbformat", "IPython"))):
        raise UsageError('to run a notebook, install its extra: pip install "gradproof[notebook]"')
    import nbformat

    try:
        notebook = nbformat.reads(Path(path).read_text("utf-8-sig"), as_version=4)
        language = notebook.metadata.get("kernelspec", {}).get("language", "python")
        found = {n: c.source for n, c in enumerate(notebook.cells, 1) if c.cell_type == "code"}
    except (ValueError, AttributeError, TypeError, nbformat.ValidationError) as error:
        reason = str(error).partition("\n")[0]
        raise UsageError(f"SCRIPT: {path} is not a notebook that can be read: {reason}") from None
    if not language.lower().startswith("python"):
        raise UsageError(f"SCRIPT: {path} is a notebook in {language}, not in Python")
    return found


def run(path: str) -> None:
    """Run the cells in order, in the notebook's folder. The first exception ends the run."""
    shell = _shell()
    sources = cells(path)
    os.chdir(os.path.dirname(path))
    for number, source in sources.items():
        shell.compile.get_code_name = lambda *_, name=f"{path}:cell {number}": name
        result = shell.run_cell(_with_lines_in_place(source))
        if error := result.error_before_exec or result.error_in_exec:
            raise error.with_traceback(_from_the_cell(error.__traceback__, path))


def _with_lines_in_place(source: str) -> str:
    """IPython drops blank lines at the top of a cell, which would shift the others."""
    source = _WRAPPING_MAGIC.sub(r"\1# \2", source.replace("\r\n", "\n"))
    first, newline, rest = source.partition("\n")
    is_cell_magic = source.lstrip().startswith("%%")
    return source if first.strip() or is_cell_magic else f"#{newline}{rest}"


def _from_the_cell(traceback: Any, path: str) -> Any:
    while traceback is not None and not traceback.tb_frame.f_code.co_filename.startswith(path):
        traceback = traceback.tb_next
    return traceback


def _shell() -> Any:
    from IPython.core.interactiveshell import InteractiveShell
    from traitlets.config import Config

    os.environ["MPLBACKEND"] = "agg"  # there is no screen for a figure to wait on
    config = Config({"HistoryManager": {"enabled": False}})
    shell: Any = InteractiveShell.instance(config=config)
    shell.enable_gui = shell.showtraceback = shell.showsyntaxerror = lambda *_, **__: None
    shell.showindentationerror = shell.showtraceback
    shell.enable_matplotlib = lambda *_: (None, "agg")
    shell.system = shell.system_raw  # no terminal of its own for each `!command`
    return shell
