"""From a running frame to the user's line."""

from __future__ import annotations

import linecache
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from types import CodeType, FrameType, FunctionType
from typing import Any
from weakref import WeakKeyDictionary

from gradproof.source import files
from gradproof.source.sites import Instruction, Site, instruction_of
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
        self._instructions: dict[tuple[int, int], tuple[CodeType, Instruction]] = {}
        self._by_span: dict[object, Instruction] = {}
        self._sites: dict[Any, Site] = {}
        self.trampolines: dict[tuple[int, int], Call] = {}
        self.fx_nodes: WeakKeyDictionary[Any, dict[str, Instruction]] = WeakKeyDictionary()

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
            site = self._sites[key] = self._site(self.instruction(user), library, ())
        return site

    def deep(self, frame: FrameType | None = None) -> Site:
        """The user's line with all library frames inside it and all of the user's outside it."""
        return self._of_stack((each, each.f_lasti) for each in frames(frame or sys._getframe(1)))

    def raised_at(self, error: BaseException) -> Site:
        stack, traceback = [], error.__traceback__
        while traceback is not None:
            stack.append((traceback.tb_frame, traceback.tb_lasti))
            traceback = traceback.tb_next
        return self._of_stack(reversed(stack))

    def _of_stack(self, stack: Iterable[tuple[FrameType, int]]) -> Site:
        library: list[Instruction] = []
        user: list[Instruction] = []
        for frame, offset in stack:
            code = frame.f_code
            kind = self._kinds[code.co_filename]
            if code.co_qualname is TRAMPOLINE:
                continue
            if kind == _USER:
                user.append(self._instruction(code, offset))
            elif kind == _LIBRARY and not user:
                if code.co_filename.startswith(files.FX) and (origin := self.traced_from(frame)):
                    user.append(origin)
                    library.clear()
                else:
                    library.append(self._instruction(code, offset))
        if not user:
            user, library = library[:1] or [self.instruction(sys._getframe(1))], library[:1]
        return self._site(user[0], tuple(library), tuple(user[1:_MOST_CALLERS]))

    def _site(self, *parts: Any) -> Site:
        return self._sites.get(parts) or self._sites.setdefault(parts, Site(*parts))

    def traced_from(self, frame: FrameType) -> Instruction | None:
        """The user's line behind a line that torch.fx has generated, which assigns to a node."""
        graph = getattr(variables(frame).get("self"), "graph", None)
        line = linecache.getline(frame.f_code.co_filename, frame.f_lineno)
        return (
            None
            if graph is None
            else self.fx_nodes.get(graph, {}).get(line.partition("=")[0].strip())
        )

    def instruction(self, frame: FrameType) -> Instruction:
        return self._instruction(frame.f_code, frame.f_lasti)

    def _instruction(self, code: CodeType, offset: int) -> Instruction:
        key = (id(code), offset)
        if key not in self._instructions:  # holding the code keeps its id from being reused
            # Python 3.11 makes a call from another instruction once it has run a few times.
            new = instruction_of(code, offset)
            self._instructions[key] = code, self._by_span.setdefault((id(code), new.position), new)
        return self._instructions[key][1]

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
