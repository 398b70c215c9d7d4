"""Tracebacks as the user would have seen them without gradproof."""

from __future__ import annotations

import traceback
from types import TracebackType

from gradproof.source import files

TRAMPOLINE = "<gradproof trampoline>"  # the qualified name of frames that stand in for the user's
_LAUNCHERS = ("<frozen runpy>", "runpy.py")
_USED_BY_SCRIPTS = (files.PACKAGE + "ops", files.PACKAGE + "nn")


def format_without_us(error: BaseException) -> str:
    report = traceback.TracebackException.from_exception(error)
    _filter(report, error, set())
    return "".join(report.format())


def _filter(report: traceback.TracebackException, error: BaseException, seen: set[int]) -> None:
    seen.add(id(error))
    report.stack[:] = [report.stack[i] for i in _kept(error.__traceback__) if i < len(report.stack)]
    links = ((report.__cause__, error.__cause__), (report.__context__, error.__context__))
    for linked_report, linked in links:
        if linked_report is not None and linked is not None and id(linked) not in seen:
            _filter(linked_report, linked, seen)


def _kept(start: TracebackType | None) -> list[int]:
    codes = [frame.f_code for frame, _ in traceback.walk_tb(start)]
    kept: list[int] = []
    for index, code in enumerate(codes):
        file = code.co_filename
        ours = file.startswith(files.PACKAGE) and not file.startswith(_USED_BY_SCRIPTS)
        if ours and kept and codes[kept[-1]].co_name == "handle_torch_function":
            del kept[-2:]  # the function handed itself to our mode, which calls it again
        if not (ours or code.co_qualname is TRAMPOLINE or (file.endswith(_LAUNCHERS) and not kept)):
            kept.append(index)
    return kept
