"""Runs a user's script or module in this process, as `python` would."""

from __future__ import annotations

import builtins
import importlib.machinery
import importlib.util
import os
import runpy
import sys
import time
from dataclasses import dataclass, field
from types import ModuleType

from gradproof.source import files


class UsageError(ValueError):
    """The command names something that can't be run."""


@dataclass(frozen=True)
class Script:
    target: str
    args: tuple[str, ...] = ()
    module: bool = False
    # As they were before the script could change them.
    folder: str = field(default_factory=os.getcwd)
    environment: dict[str, str] = field(default_factory=os.environ.copy)
    started: float = field(default_factory=time.monotonic)

    def prepare(self) -> None:
        """Set `sys.argv` and `sys.path`, and make sure that there is something to run."""
        sys.argv = [self.target, *self.args]
        if self.module:
            self._put_first(os.getcwd())
            self._claim_package()
        elif os.path.isdir(self.target):
            if not os.path.isfile(os.path.join(self.target, "__main__.py")):
                raise UsageError(f"SCRIPT: {self.target} is a folder with no __main__.py")
        elif not os.path.exists(self.target):
            raise UsageError(f"SCRIPT: there is no file {self.target}")
        elif not os.access(self.target, os.R_OK):
            raise UsageError(f"SCRIPT: {self.target} can't be read")
        else:
            self._put_first(os.path.dirname(os.path.realpath(self.target)))

    def _put_first(self, folder: str) -> None:
        sys.path[: 0 if sys.flags.safe_path else 1] = [folder]

    def _claim_package(self) -> None:
        """Whatever is run is the user's code, even if it is installed."""
        top = self.target.partition(".")[0]
        spec = importlib.util.find_spec(top) if top.isidentifier() else None
        if spec is None:
            raise UsageError(f"-m: there is no module {self.target}")
        folders = list(spec.submodule_search_locations or ())
        files.own_folders += [folder + os.sep for folder in folders] or [spec.origin or top]
        for part in self.target.split(".")[1:]:  # without importing the packages on the way
            spec = importlib.machinery.PathFinder.find_spec(part, folders) if folders else None
            if spec is None:
                raise UsageError(f"-m: there is no module {self.target}")
            folders = list(spec.submodule_search_locations or ())

    def run(self) -> None:
        # `__main__` stays the script's afterwards, for its threads, atexit handlers and pickles.
        main = sys.modules["__main__"] = ModuleType("__main__")
        vars(main).update(__builtins__=builtins, __annotations__={})
        if self.module:
            runpy._run_module_as_main(self.target)  # type: ignore[attr-defined]
        elif os.path.isdir(self.target):
            self._put_first(os.path.abspath(self.target))
            runpy._run_module_as_main("__main__", alter_argv=False)  # type: ignore[attr-defined]
        else:
            path = os.path.abspath(self.target)
            main.__file__ = path
            main.__loader__ = importlib.machinery.SourceFileLoader("__main__", path)
            with open(path, "rb") as file:
                code = compile(file.read(), path, "exec", dont_inherit=True)
            exec(code, vars(main))
