"""Follows values that leave PyTorch as numbers or arrays, and recognises them coming back."""

from __future__ import annotations

import ast
import inspect
from collections.abc import Iterable
from types import FrameType
from typing import Any

import torch

from gradproof.source import dataflow, syntax
from gradproof.source.dataflow import CALLER, Channel
from gradproof.source.frames import Sites, frames, variables
from gradproof.source.sites import Instruction, Site
from gradproof.trace.records import Cut, CutKind, Trace, merge_cuts

_MOST_OBJECTS = 256
_UNKNOWN = object()


class Escapes:
    """The values that have left, by the line at which they did."""

    def __init__(self, trace: Trace, sites: Sites) -> None:
        self._trace = trace
        self._sites = sites
        self.latest: dict[Site, tuple[Cut, ...]] = {}
        self._sources: dict[Channel, list[Site]] = {}
        self._exits: set[tuple[str, int]] = set()
        self._flows_from: dict[tuple[Instruction, Any], frozenset[Channel]] = {}
        # Kept alive, so that no other object takes their address.
        self._floats: dict[int, tuple[float, tuple[Cut, ...]]] = {}
        self._numbers: dict[Site, float] = {}  # the latest that left at each line
        self._first_met: dict[tuple[Site, Site], tuple[object, float | None]] = {}
        self._entering_unseen: tuple[Cut, ...] = ()
        self._recent: tuple[Cut, ...] = ()

    def left(self, site: Site, cuts: tuple[Cut, ...], result: object) -> None:
        flows_to = dataflow.flows_to(site)
        if site not in self.latest:
            if site.third_party:
                self._exits.add((site.library[0].file, site.library[0].first_line))
            for channel in flows_to.channels:
                self._sources.setdefault(channel, []).append(site)
        self.latest[site] = merge_cuts(self.latest.get(site, ()), cuts)
        if flows_to.enters_unseen:
            self._entering_unseen = merge_cuts(self._entering_unseen, cuts)
        fresh = tuple(cut for cut in cuts if cut.born > self._trace.last_backward)
        self._recent = merge_cuts(self._recent, fresh)
        if type(result) is float:
            self._floats[id(result)] = (result, cuts)
            self._numbers[site] = result
            if len(self._floats) > _MOST_OBJECTS:
                del self._floats[next(iter(self._floats))]

    def take_unseen(self, site: Site) -> tuple[Cut, ...]:
        """The cuts of a tensor that appeared from nowhere, as `torch.FloatTensor` makes them."""
        cuts, self._entering_unseen = self._entering_unseen, ()
        if not cuts and self._recent and dataflow.builds_from_arguments(site.instruction):
            return self.guesses()
        return cuts

    def guesses(self) -> tuple[Cut, ...]:
        """What left during this forward pass, for a tensor built from who knows what."""
        return tuple(cut._replace(doubtful=True) for cut in self._recent)

    def end_of_forward(self) -> None:
        self._trace.escapes.update(
            (cut.site, cut) for cut in self._recent if cut.site in self.latest
        )
        self._recent = ()

    def returning(
        self, frame: FrameType, operands: dict[int | str, object], positional: int, lookups: bool
    ) -> tuple[Cut, ...]:
        """The cuts behind the Python operands of the call that `frame` is making."""
        cuts: tuple[Cut, ...] = ()
        for operand in operands.values():
            if (known := self._floats.get(id(operand))) is not None:
                cuts = merge_cuts(cuts, known[1])
        if cuts or not self._is_read(frame):
            return cuts
        wanted: Any = (tuple(operands), positional)
        for each in frames(frame):
            if not self._is_read(each):
                continue
            channels = self._channels(each, wanted, lookups)
            for site in {site for channel in channels for site in self._sources.get(channel, ())}:
                cuts = merge_cuts(cuts, self.latest[site])
                self._check_link(site, self._sites.at(frame), operands)
            if CALLER not in channels:
                break
            wanted = None
        return cuts

    def _is_read(self, frame: FrameType) -> bool:
        """Of a library's source, only the functions in which a value has left are read."""
        code = frame.f_code
        return self._sites.is_user(frame) or (code.co_filename, code.co_firstlineno) in self._exits

    def _check_link(self, left: Site, back: Site, operands: dict[int | str, object]) -> None:
        """The source may be misread. A number that stays put while the other moves is not it."""
        if left in self._numbers and all(type(operand) is float for operand in operands.values()):
            now = list(operands.values()), self._numbers[left]
            first = self._first_met.setdefault((left, back), now)
            follows = self._trace.follows_escape
            if now[0] != first[0] or now[1] != first[1]:
                follows[left, back] = follows.get((left, back), False) or now[0] != first[0]

    def _channels(self, frame: FrameType, wanted: Any, lookups: bool) -> frozenset[Channel]:
        instruction = self._sites.instruction(frame)
        if (instruction, wanted) not in self._flows_from:
            expressions = _expressions(syntax.node_at(instruction), wanted)
            scope = _Scope(frame, any(not isinstance(e, ast.Constant) for e in expressions))
            if len(expressions) == 2 and wanted and len(wanted[0]) == 1:
                # One side of an operator is the tensor; if the other is plainly a number, take it.
                expressions = [e for e in expressions if scope.is_number(e)] or expressions
            self._flows_from[instruction, wanted] = frozenset(
                dataflow.flows_from(expressions, scope.is_tensor, lookups)
            )
        return self._flows_from[instruction, wanted]


def _expressions(node: ast.AST | None, wanted: Any) -> list[ast.expr]:
    """The source of the wanted operands, or of all arguments."""
    match node:
        case ast.BinOp(left, _, right) | ast.Compare(left, _, [right]):
            return [left, right]
        case ast.AugAssign(value=value):
            return [value]
        case ast.Subscript(slice=index, ctx=ast.Store()):
            stored = getattr(syntax.statement_of(node), "value", None)
            return [index] if stored is None else [index, stored]
        case ast.Subscript(slice=index):
            return [index]
        case ast.Call(_, arguments, keywords) if wanted is None:
            return [*arguments, *(keyword.value for keyword in keywords)]
        case ast.Call(_, arguments, keywords):
            places, positional = wanted
            receiver = positional - len(arguments)  # 1 for a method
            named = [keyword.value for keyword in keywords if keyword.arg in places]
            return named + [a for i, a in enumerate(arguments, receiver) if i in places]
    return []


class _Scope:
    """Looks up names and attributes in a frame without running any of the user's code."""

    def __init__(self, frame: FrameType, needed: bool) -> None:
        self._names = {**frame.f_globals, **variables(frame)} if needed else {}

    def is_tensor(self, node: ast.expr) -> bool:
        return issubclass(type(self._value(node)), torch.Tensor | torch.nn.Module) and not (
            isinstance(node, ast.Name) and node.id == "self"
        )

    def is_number(self, node: ast.expr) -> bool:
        return issubclass(type(self._value(node)), int | float)

    def _value(self, node: ast.expr) -> object:
        match node:
            case ast.Constant(value):
                return value
            case ast.Name(name):
                return self._names.get(name, _UNKNOWN)
            case ast.Attribute(owner, name):
                return inspect.getattr_static(self._value(owner), name, _UNKNOWN)
        return _UNKNOWN


def kind_of_escape(kind: CutKind, site: Site) -> CutKind:
    """Tell `float(x)` and `FloatTensor([x])` from `math.exp(x)`: all three call `__float__`."""
    if kind is not CutKind.MATH:
        return kind
    name = syntax.called_name(syntax.node_at(site.instruction))
    if name.endswith("Tensor"):
        return CutKind.CONSTRUCTOR
    return CutKind.ITEM if name in ("float", "complex", "") else CutKind.MATH


def python_operands(
    arguments: Iterable[tuple[int | str, object]], any_kind: bool
) -> dict[int | str, object]:
    """The arguments that could be, or hold, a value that left PyTorch."""
    return {
        place: argument
        for place, argument in arguments
        if isinstance(argument, float)
        or type(argument).__module__ == "numpy"
        or (any_kind and isinstance(argument, int | list | tuple | slice))
    }
