"""Finding the call whose gradient is wrong, by experiment.

Move the arguments of every call from the k-th onward. Autograd predicts the effect correctly if
and only if all of those calls pass their gradient back correctly, so k can be found by bisection.
"""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from gradproof._torch import private, trees
from gradproof.numeric import floats
from gradproof.numeric.rerun.function_mode import (
    ESCAPES,
    Call,
    Observer,
    Proceed,
    Site,
    is_live,
    site,
)
from gradproof.numeric.verification.finite_differences import AGREEMENT, Point
from gradproof.numeric.verification.stop_gradients import Stops
from gradproof.report import Related
from gradproof.source.files import is_library
from gradproof.source.location import locate, span

_LEAVE_AUTOGRAD = {*ESCAPES, "tensor", "as_tensor", "asarray", "new_tensor"}
# These care which tensor they are given, so their arguments can't be swapped for moved ones.
_IDENTITY = {"grad", "backward", "register_hook", "retain_grad", "requires_grad_", "_base"}


@dataclass
class _Step:
    """A call that was given something with a gradient."""

    index: int
    where: Site
    label: str
    custom: Any
    can_move: bool
    is_suspect: bool  # enough to be blamed when it can't be put to the test
    views: list[tuple[Tensor, int]] = field(default_factory=list)  # results, and their versions


def culprit(point: Point, gap: float = math.inf) -> list[Related]:
    """The last call that passes back a wrong gradient, or nothing if none can be shown to.

    `gap` is how far off a slope is known to be, which tells how closely to look.
    """
    return _search(point, torch.float64, gap)


def non_finite_culprit(point: Point, dtype: torch.dtype | None) -> list[Related]:
    """The call whose backward turns a finite gradient into one that isn't."""
    return _search(point, dtype, math.nan)


def custom_calls(point: Point) -> list[tuple[Any, tuple[Any, ...], list[Related]]]:
    """The first call of a custom `Function` at each line: its `apply`, arguments and lines."""
    found: dict[object, tuple[Any, tuple[Any, ...], list[Related]]] = {}

    def alone(tensor: Tensor) -> Tensor:
        return tensor.detach().clone().requires_grad_(tensor.requires_grad)

    def observe(call: Call, proceed: Proceed) -> Any:
        if call.custom and torch.is_grad_enabled() and any(map(is_live, call.tensors)):
            step = _Step(0, site(), _describe(call, [])[0], call.custom, False, True)
            if (step.where, call.custom) not in found:
                args = trees.replace(alone, call.args)
                found[step.where, call.custom] = (call.custom.apply, args, _lines(step))
        return proceed(call)

    if point.subject.native_run.has_custom_functions:
        point.subject.values(observers=[observe])
    return list(found.values())


def _search(point: Point, dtype: torch.dtype | None, gap: float) -> list[Related]:
    steps = _survey(point, dtype)
    movable = [step for step in steps if step.can_move]

    def fails_from(first: int) -> bool:
        probe = _Probe({step.index for step in movable[first:]})
        try:
            return probe.finds_fault(point, dtype, gap)
        except Exception:  # The function can't bear the experiment, which shows nothing.
            return False

    low, high = (0 if fails_from(0) else -1), len(movable)
    while low >= 0 and high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if fails_from(middle) else (low, middle)
    found = movable[low] if low >= 0 else None
    if math.isnan(gap):
        label = "the gradient stops being finite in this call's backward"
        return [Related(label, locate(*found.where))] if found else []
    if found is None or not found.is_suspect:  # The fault may lie between two calls.
        later = (step for step in steps if found is None or step.index > found.index)
        found = next((step for step in later if step.is_suspect and not step.can_move), found)
    return _lines(found) if found else []


def _lines(step: _Step) -> list[Related]:
    lines = [Related(step.label, locate(*step.where))]
    code = getattr(getattr(step.custom, "backward", None), "__code__", None)
    if code and not is_library(code.co_filename):
        line = next((n for _, _, n in code.co_lines() if n and n > code.co_firstlineno), None)
        last = max((n for _, _, n in code.co_lines() if n), default=code.co_firstlineno)
        where = span(code.co_filename, line or last, None, last, None)
        lines.append(Related(f"the backward of {step.custom.__name__}", where))
    return lines


def _survey(point: Point, dtype: torch.dtype | None) -> list[_Step]:
    steps: list[_Step] = []
    counter = itertools.count()

    def observe(call: Call, proceed: Proceed) -> Any:
        index, live = next(counter), [tensor for tensor in call.tensors if is_live(tensor)]
        result = proceed(call)
        made = [tensor for tensor in trees.tensors(result) if trees.is_float(tensor)]
        writes = call.written or (call.name == "data" and result is None)
        if live and (made or writes or call.name in ESCAPES or call.name in _IDENTITY):
            label, is_suspect = _describe(call, made)
            step = _Step(index, site(), label, call.custom, call.name not in _IDENTITY, is_suspect)
            memories = {private.storage(tensor) for tensor in live}
            shared = [t for t in made if private.storage(t) in memories and not call.written]
            step.views = [(tensor, private.version(tensor)) for tensor in shared]
            steps.append(step)
        return result

    point.subject.values(dtype, adjust=point.moved(), observers=[observe])
    for step in steps:  # A write to a view of a moved copy would miss the original.
        if any(private.version(view) != version for view, version in step.views):
            step.can_move = False
            if step.is_suspect:
                step.label = "a write through this is hidden from autograd"
    return steps


def _describe(call: Call, made: list[Tensor]) -> tuple[str, bool]:
    """What to say if the call is to blame, and whether it is a usual suspect."""
    name = call.name.strip("_")
    if call.custom:
        return f"the backward of {call.name} is not the derivative of its forward", True
    if not torch.is_grad_enabled():
        return "`no_grad` stops the gradient, but the value still affects the output", True
    if name == "detach":
        return "this stops the gradient, but the value still affects the output", True
    if name == "register_hook":
        return "this hook changes the gradient", True
    if name in ("grad", "backward"):
        is_cut = bool(made) and not call.kwargs.get("create_graph")
        return "without `create_graph=True`, the result has no gradient of its own", is_cut
    is_cut = bool(made) and not any(map(is_live, made)) and not name.endswith("_like")
    if call.name in _LEAVE_AUTOGRAD or name == "data" or is_cut:
        return "the value leaves autograd here, but still affects the output", True
    return "the gradient that comes back through this call is not its derivative", False


class _Probe:
    """Adds a little to the arguments of the chosen calls."""

    def __init__(self, chosen: set[int]) -> None:
        self._chosen = chosen
        self._moves: dict[tuple[int, int], Tensor] = {}
        self._leaves: list[Tensor] = []

    def finds_fault(self, point: Point, dtype: torch.dtype | None, known_gap: float) -> bool:
        stops = Stops(point.holds)
        observers: list[Observer] = [self._observer(None), stops]
        with point.subject.run(dtype, adjust=point.moved(), observers=observers) as run:
            gradients = run.backward(point.weights, self._leaves)
        if math.isnan(known_gap):
            return not all(floats.all_finite(found) for found in gradients if found is not None)
        claimed, scale = floats.project(
            zip(gradients, map(trees.real, self._moves.values()), strict=True)
        )
        gaps: list[float] = []
        for step in (1e-6, 1e-5, 1e-4, 1e-3, 1e-7, 1e-8):
            ahead, behind = (
                stops.replay(point.subject, point.moved(), lambda s=s: [self._observer(s)])  # type: ignore[misc]
                for s in (step, -step)
            )
            gap = point.rise(ahead, behind) / (2 * step) - claimed
            if abs(gap) <= min(AGREEMENT * scale / 10, known_gap / 300):
                return False
            is_clear = abs(gap) > 10 * point.rounding(step)
            if is_clear and any(math.isclose(gap, other, rel_tol=0.05) for other in gaps):
                return True
            gaps.append(gap)
        return False

    def _observer(self, step: float | None) -> Observer:
        """With no step, add zeros that collect the gradient, and choose the moves."""
        counter = itertools.count()

        def observe(call: Call, proceed: Proceed) -> Any:
            index, places = next(counter), itertools.count()
            if index not in self._chosen:
                return proceed(call)
            sets_data = call.name == "data" and len(call.args) > 1
            targets = {id(tensor) for tensor in (call.args[:1] if sets_data else call.written)}

            def move(tensor: Tensor) -> Tensor:
                key = (index, next(places))
                if step is not None:
                    return tensor + step * self._moves[key] if key in self._moves else tensor
                if id(tensor) in targets or not tensor.requires_grad or not _is_plain(tensor):
                    return tensor
                # Equal values move alike and round ones stay, which keeps clear of kinks.
                values = tensor.detach()
                self._moves[key] = (values * floats.scramble(values.abs(), index)).nan_to_num(
                    0, 0, 0
                )
                self._leaves.append(torch.zeros_like(values, requires_grad=True))
                return tensor + self._leaves[-1]

            with torch.enable_grad():
                args, kwargs = trees.replace(move, (call.args, call.kwargs))
            return proceed(replace(call, args=args, kwargs=kwargs))

        return observe


def _is_plain(tensor: Tensor) -> bool:
    return private.storage(tensor) is not None and not tensor.is_inference()
