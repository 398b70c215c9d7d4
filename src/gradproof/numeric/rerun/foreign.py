"""Noticing code that our modes can't see into: kernels that take memory, and compiled code."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType, ModuleType
from typing import Any

import torch

from gradproof._torch import private, private_numeric
from gradproof._torch.patches import OnImport, Patch

_PYTORCHS_OWN = {"aten", "prim", "prims", "profiler"}


def is_foreign_operator(function: Any) -> bool:
    """Is this an operator that somebody has registered through `torch.library` or in C++?"""
    namespace = private_numeric.namespace_of(function)
    return namespace is not None and namespace not in _PYTORCHS_OWN


@contextmanager
def noticing_extensions(notice: Callable[[str], None]) -> Iterator[None]:
    """A C++ extension takes tensors with no word to any mode. Only a profiler sees the call."""

    def profile(frame: FrameType, event: str, function: Any) -> None:
        module = getattr(function, "__module__", None) if event == "c_call" else None
        if module and module.partition(".")[0] not in ("torch", "builtins"):
            signature = (function.__doc__ or "").partition("\n")[0]  # pybind11 writes it there
            if "Tensor" in signature or signature.endswith("(*args, **kwargs)"):
                notice(f"it calls the extension {module}")

    if sys.getprofile() is not None:  # There is room for one only.
        yield
        return
    sys.setprofile(profile)
    try:
        yield
    finally:
        sys.setprofile(None)


@contextmanager
def compiled_code_run_eagerly(notice: Callable[[], None]) -> Iterator[None]:
    """`torch.compile` is switched off, and `notice` is called where it would have been used."""

    def wrap(choose: Callable[[Any], Any]) -> Callable[[Any], Any]:
        def choose_nothing(callback: Any) -> Any:
            if callback:
                notice()
            return choose(None)

        return choose_nothing

    def switch_off(compiler: ModuleType) -> None:
        patch = Patch(compiler, private.COMPILER_CHOICE, wrap)
        patch.apply()
        stack.callback(patch.undo)

    with ExitStack() as stack:
        if private.COMPILER_MODULE in sys.modules:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.callback(OnImport(private.COMPILER_MODULE, switch_off).cancel)
        yield
