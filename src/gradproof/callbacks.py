"""Callbacks that watch the first steps of a Lightning or Hugging Face run, and then leave.

Each imports its trainer's library when it is first asked for.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gradproof.integrations.lightning import LightningCallback
    from gradproof.integrations.transformers import TransformersCallback

__all__ = ["LightningCallback", "TransformersCallback"]

_HOMES = {"LightningCallback": "lightning", "TransformersCallback": "transformers"}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(f"gradproof.integrations.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
