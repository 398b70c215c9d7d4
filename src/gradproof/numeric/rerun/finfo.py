"""An epsilon is part of the function, so `torch.finfo` stays what it is as written."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from gradproof._torch.patches import Patch
from gradproof.numeric.errors import call_theirs

_FINFO = torch.finfo


@contextmanager
def as_written(limits: dict[Any, Any], *, record: bool) -> Iterator[None]:
    """Record each line's `finfo` in `limits`, or give it the recorded one."""
    is_active = True

    def finfo(*args: Any, **kwargs: Any) -> Any:
        caller, found = sys._getframe(1), call_theirs(_FINFO, *args, **kwargs)
        where = (caller.f_code, caller.f_lasti)
        if is_active and record:
            limits[where] = found
        return limits.get(where, found) if is_active else found

    def wrap(outer: Any) -> Any:
        def attribute(name: str) -> Any:
            if name != "finfo":
                return call_theirs(outer, name)
            # Modules that are first imported now, and the compiler's tables, keep what they get.
            caller = sys._getframe(1)
            is_internal = caller.f_globals.get("__name__", "").startswith("torch._")
            return _FINFO if is_internal or caller.f_code.co_name == "<module>" else finfo

        return attribute

    patch, previous = Patch(torch, "__getattr__", wrap), vars(torch).get("finfo")
    patch.apply()
    vars(torch).pop("finfo", None)
    try:
        yield
    finally:
        is_active = False
        if previous is not None:
            vars(torch)["finfo"] = previous
        patch.undo()
