"""Has Python run edited sources in place of some files, so that a trial of a fix writes to none."""

from __future__ import annotations

import importlib.util
import io
import linecache
import os
import sys
import tokenize
from collections.abc import Callable
from importlib.machinery import SourceFileLoader
from typing import Any

from gradproof._torch.patches import Patch


def install(sources: dict[str, bytes]) -> None:
    """`sources` has the contents by real path."""

    def edited(path: Any) -> bytes | None:
        return sources.get(os.path.realpath(path)) if isinstance(path, str) else None

    def redirect(owner: Any, name: str, opened: Callable[[bytes], Any]) -> None:
        def wrap(original: Callable[[Any], Any]) -> Callable[[Any], Any]:
            return lambda path: original(path) if (new := edited(path)) is None else opened(new)

        Patch(owner, name, wrap).apply()

    def get_code(loader: SourceFileLoader, name: str) -> Any:
        source = edited(loader.path)  # its cached bytecode is neither read nor written
        return usual(loader, name) if source is None else loader.source_to_code(source, loader.path)

    is_starting = not hasattr(sys.modules["__main__"], "__file__")
    if is_starting and edited(sys.argv[0]) is not None:
        _start_again()
    usual = SourceFileLoader.get_code
    Patch(SourceFileLoader, "get_code", lambda _: get_code).apply()
    redirect(io, "open_code", io.BytesIO)
    redirect(tokenize, "open", lambda source: io.StringIO(importlib.util.decode_source(source)))
    linecache.clearcache()


def _start_again() -> None:
    """`python train.py` reads its script in C, out of our reach. Our own starter does not."""
    flags = sys.orig_argv[1 : -len(sys.argv)]
    starter = ["-m", "gradproof.runner.inside.main", "file"]
    os.execv(sys.executable, [sys.executable, *flags, *starter, *sys.argv])
