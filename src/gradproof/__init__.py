"""Finds the line where a PyTorch gradient broke.

Names load on first use, so that `gradproof --help` and an idle pytest plugin don't import torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from gradproof._version import __version__ as __version__

if TYPE_CHECKING:
    from gradproof.checker import check
    from gradproof.guardian import guard
    from gradproof.numeric import compare, influence, verify
    from gradproof.report import GradientError, Report
    from gradproof.watcher import watch

__all__ = ["GradientError", "Report", "check", "compare", "guard", "influence", "verify", "watch"]

_HOMES = {
    "GradientError": "report",
    "Report": "report",
    "check": "checker",
    "compare": "numeric",
    "guard": "guardian",
    "influence": "numeric",
    "load_ipython_extension": "integrations.notebook",
    "verify": "numeric",
    "watch": "watcher",
}
_SUBMODULES = ("callbacks", "nn", "ops", "testing")


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return import_module(f"gradproof.{name}")
    if name in _HOMES:
        return getattr(import_module(f"gradproof.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'gradproof' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, *_SUBMODULES]
