"""From a running frame to the user's line."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterator
from types import CodeType, FrameType, FunctionType
from typing import Any

from gradproof.source import files
from gradproof.source.sites import Instruction, Site, instructions_of
from gradproof.source.tracebacks import TRAMPOLINE

_USER, _LIBRARY, _PLUMBING = range(3)
_PLUMBING_FILES = (
    os.path.join("torch", "overrides.py"),
    os.path.join("torch", "_tensor.py"),
    os.path.join("torch", "_ops.py"),
    os.path.join("torch", "utils", "_device.py"),
)

Call = Callable[[Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]


class _Kinds(dict[str, int]):
    def __missing__(self, filename: str) -> int:
        ours = filename.startswith(files.PACKAGE) and not filename.startswith(_PUBLIC_OPS)
        if ours or filename.endswith(_PLUMBING_FILES):
            kind = _PLUMBING
        else:
            kind = _LIBRARY if files.is_library(filename) else _USER
        self[filename] = kind
        return kind


_PUBLIC_OPS = (files.PACKAGE + "ops", files.PACKAGE + "nn")


class Sites:
    """Interns instructions and sites. Keys use `id(code)`: hashing a code object is slow."""

    def __init__(self) -> None:
        self._kinds = _Kinds()
        self._instructions: dict[int, tuple[CodeType, tuple[Instruction, ...]]] = {}
        self._sites: dict[Any, Site] = {}
        self.trampolines: dict[tuple[int, int], Call] = {}

    def is_user(self, frame: FrameType) -> bool:
        return self._kinds[frame.f_code.co_filename] == _USER

    def caller(self, frame: FrameType, function: object = None) -> FrameType:
        """The frame that called `function`, above the dispatch machinery and the function."""
        code = getattr(function, "__code__", None)
        while frame.f_back is not None and (
            self._kinds[frame.f_code.co_filename] == _PLUMBING
            or frame.f_code is code
            or frame.f_code.co_qualname is TRAMPOLINE
        ):
            frame = frame.f_back
        return frame

    def at(self, frame: FrameType) -> Site:
        """The user's line and the innermost library line. This runs once per operation."""
        kinds = self._kinds
        user: FrameType | None = frame
        while user is not None and kinds[user.f_code.co_filename]:
            user = user.f_back
        user = user or frame
        key = (id(frame.f_code), frame.f_lasti, id(user.f_code), user.f_lasti)
        site = self._sites.get(key)
        if site is None:
            library = () if user is frame else (self.instruction(frame),)
            site = self._sites[key] = Site(self.instruction(user), library)
        return site

    def deep(self, frame: FrameType | None = None) -> Site:
        """The user's line with all library frames inside it and all of the user's outside it."""
        library: list[Instruction] = []
        user: list[Instruction] = []
        for each in frames(frame or sys._getframe(1)):
            kind = self._kinds[each.f_code.co_filename]
            if each.f_code.co_qualname is TRAMPOLINE:
                continue
            if kind == _USER:
                user.append(self.instruction(each))
            elif kind == _LIBRARY and not user:
                library.append(self.instruction(each))
        if not user:
            user, library = library[:1] or [self.instruction(sys._getframe(1))], library[:1]
        key = (tuple(library), tuple(user[:_MOST_CALLERS]))
        if key not in self._sites:
            self._sites[key] = Site(user[0], key[0], key[1][1:])
        return self._sites[key]

    def instruction(self, frame: FrameType) -> Instruction:
        code = frame.f_code
        if id(code) not in self._instructions:  # holding the code keeps its id from being reused
            self._instructions[id(code)] = code, instructions_of(code)
        return self._instructions[id(code)][1][max(frame.f_lasti, 0) // 2]

    def trampoline(self, frame: FrameType) -> Call:
        """A function that calls from the frame's file and line, so that warnings point there."""
        key = (id(frame.f_code), frame.f_lasti)
        call = self.trampolines.get(key)
        if call is None:
            code = _CALL.__code__.replace(
                co_filename=self.instruction(frame).file,
                co_firstlineno=frame.f_lineno or 1,
                co_name=frame.f_code.co_name,
                co_qualname=TRAMPOLINE,
            )
            call = self.trampolines[key] = FunctionType(code, frame.f_globals)
        return call


_MOST_CALLERS = 8  # recursion would otherwise make a site per depth
_CALL: Call = lambda function, args, kwargs: function(*args, **kwargs)  # noqa: E731 (one line)


def frames(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def variables(frame: FrameType) -> dict[str, Any]:
    """A copy of the frame's local variables that leaves no reference to them behind."""
    snapshot = frame.f_locals
    found = dict(snapshot)
    # Before Python 3.13 the frame keeps the snapshot, and with it every activation in it.
    # More than three references mean that the program holds it too, through `locals()`.
    if type(snapshot) is dict and sys.getrefcount(snapshot) <= 3 and frame.f_trace is None:
        for name in frame.f_code.co_varnames:
            snapshot.pop(name, None)
    return found
