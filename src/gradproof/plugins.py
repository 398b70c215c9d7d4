"""Finds the parts of the checks in `checks/`, so that the core has to name none of them."""

from __future__ import annotations

import functools
import importlib
from pathlib import Path
from types import ModuleType

_CHECKS = Path(__file__).with_name("checks")


@functools.cache
def modules(pattern: str) -> list[ModuleType]:
    """Import, from the folder of every check, the modules whose name matches `pattern`."""
    files = sorted(_CHECKS.glob(f"*/{pattern}.py"))
    return [importlib.import_module(f"gradproof.checks.{f.parent.name}.{f.stem}") for f in files]
