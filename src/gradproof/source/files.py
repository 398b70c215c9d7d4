"""Whose code a file is: the user's, a library's, or ours."""

from __future__ import annotations

import itertools
import os
import sysconfig

PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
_INSTALL_FOLDERS = {"site-packages", "dist-packages"}
FX = "<eval_with_key>"  # the code that torch.fx generates
_GENERATED = ("<frozen", FX, "<__array_function__")
_FOUNDATIONS = {"torch", "numpy", "scipy", "gradproof"}

# Folders that count as the user's although they are installed, as under `gradproof run -m`.
own_folders: list[str] = []


def is_library(filename: str) -> bool:
    """Is this file installed code, which the user is not expected to change?"""
    if filename.startswith(tuple(own_folders)):
        return False
    if filename.startswith((PACKAGE, _STANDARD_LIBRARY, *_GENERATED)):
        return True
    return not _INSTALL_FOLDERS.isdisjoint(filename.split(os.sep))


def is_third_party(filename: str) -> bool:
    """Is this file an installed library other than PyTorch, NumPy and SciPy?"""
    folders = itertools.pairwise(filename.split(os.sep) if is_library(filename) else ())
    return any(outer in _INSTALL_FOLDERS and inner not in _FOUNDATIONS for outer, inner in folders)
