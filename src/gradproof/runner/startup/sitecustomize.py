"""Starts gradproof in each Python process under `gradproof run`.

The command puts this folder on PYTHONPATH. Any Python may run this file, also an old one, or one in
whose environment gradproof is not installed.
"""

import importlib.machinery
import importlib.util
import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))


def _join_the_run() -> None:
    if "gradproof" not in sys.modules:
        # Only the package is borrowed: the rest of its environment stays out of sight.
        home = os.path.dirname(os.path.dirname(os.path.dirname(_HERE)))
        _load(importlib.machinery.PathFinder.find_spec("gradproof", [home]))
    importlib.import_module("gradproof.runner.inside.agent").join_the_run()


def _load(spec: "importlib.machinery.ModuleSpec | None") -> None:
    if spec is not None and spec.loader is not None:
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _HERE]
try:
    if sys.version_info >= (3, 11) and "GRADPROOF_RUN" in os.environ:  # noqa: UP036
        _join_the_run()
finally:
    _load(importlib.machinery.PathFinder.find_spec("sitecustomize"))  # the one that this one hides
