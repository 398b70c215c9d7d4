"""What can be run: a script, module or notebook as `python` would, or any command."""

from __future__ import annotations

import builtins
import importlib.machinery
import importlib.util
import io
import os
import runpy
import shutil
import sys
from dataclasses import dataclass, field
from types import ModuleType

from gradproof.runner import notebook
from gradproof.runner.errors import UsageError
from gradproof.source import files


@dataclass(frozen=True)
class Command:
    """A program and its arguments. The Python processes under it are watched."""

    words: list[str]

    def check(self) -> None:
        program = self.words[0]
        if shutil.which(program) is None:
            found = "can't be executed" if os.path.exists(program) else "was not found"
            raise UsageError(f"COMMAND: {program} {found}")


@dataclass(frozen=True)
class Script:
    """Python code that gradproof starts itself."""

    target: str
    args: list[str] = field(default_factory=list)
    module: bool = False

    @property
    def is_notebook(self) -> bool:
        return not self.module and self.target.lower().endswith(".ipynb")

    def check(self) -> None:
        """Make sure that there is something to run."""
        if self.module:
            self._find_module()
        elif os.path.isdir(self.target):
            if not os.path.isfile(os.path.join(self.target, "__main__.py")):
                raise UsageError(f"SCRIPT: {self.target} is a folder with no __main__.py")
        elif not os.path.exists(self.target):
            hint = "; to run a command, put -- before it" if shutil.which(self.target) else ""
            raise UsageError(f"SCRIPT: there is no file {self.target}{hint}")
        elif not os.access(self.target, os.R_OK):
            raise UsageError(f"SCRIPT: {self.target} can't be read")
        elif self.target.endswith(".sh"):
            raise UsageError(f"SCRIPT: for a shell script, use `gradproof run -- sh {self.target}`")
        elif self.is_notebook:
            notebook.cells(self.target)

    def _find_module(self) -> list[str]:
        """The folders, or the file, of its top package. Nothing is imported."""
        top, *parts = self.target.split(".")
        spec = None
        if top.isidentifier():
            spec = importlib.machinery.PathFinder.find_spec(top, [os.getcwd()])
            if spec is None or spec.loader is None:  # a plain folder yields to an installed package
                spec = importlib.util.find_spec(top) or spec
        if spec is None:
            raise UsageError(f"-m: there is no module {self.target}")
        folders = list(spec.submodule_search_locations or ())
        own = [folder + os.sep for folder in folders] or [spec.origin or top]
        for part in parts:
            spec = importlib.machinery.PathFinder.find_spec(part, folders) if folders else None
            if spec is None:
                raise UsageError(f"-m: there is no module {self.target}")
            folders = list(spec.submodule_search_locations or ())
        return own

    def run(self) -> None:
        """Run it in this process."""
        sys.argv = [self.target, *self.args]
        # `__main__` stays the script's afterwards, for its threads, atexit handlers and pickles.
        main = sys.modules["__main__"] = ModuleType("__main__")
        vars(main).update(__builtins__=builtins, __annotations__={})
        if self.module:
            _put_first(os.getcwd())
            files.own_folders += self._find_module()  # the user's code, even if it is installed
            runpy._run_module_as_main(self.target)  # type: ignore[attr-defined]
        elif os.path.isdir(self.target):
            _put_first(os.path.abspath(self.target))
            runpy._run_module_as_main("__main__", alter_argv=False)  # type: ignore[attr-defined]
        else:
            path = os.path.abspath(self.target)
            _put_first(os.path.dirname(os.path.realpath(path)))
            notebook.run(path) if self.is_notebook else _execute(path, main)


def _put_first(folder: str) -> None:
    sys.path[: 0 if sys.flags.safe_path else 1] = [folder]


def _execute(path: str, main: ModuleType) -> None:
    main.__file__ = path
    main.__loader__ = importlib.machinery.SourceFileLoader("__main__", path)
    with io.open_code(path) as file:
        code = compile(file.read(), path, "exec", dont_inherit=True)
    exec(code, vars(main))


def choose(words: list[str], module: bool, may_be_command: bool) -> Script | Command:
    """After `--`, a program is a command; Python source is a script there too."""
    first = words[0]
    is_source = first.lower().endswith((".py", ".ipynb", ".pyw"))
    is_plain_file = os.path.exists(first) and not shutil.which(first) and not first.endswith(".sh")
    if may_be_command and not (module or is_source or is_plain_file):
        return Command(words)
    return Script(first, words[1:], module)
