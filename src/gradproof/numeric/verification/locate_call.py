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

from gradproof._torch import graph, private, trees
from gradproof.numeric import floats
from gradproof.numeric.errors import Failed
from gradproof.numeric.rerun.function_mode import Call, Observer, Proceed, is_live, site
from gradproof.numeric.rerun.rerunner import Rerunner
from gradproof.numeric.verification import custom_calls
from gradproof.numeric.verification.finite_differences import AGREEMENT, Point
from gradproof.numeric.verification.stop_gradients import Stops
from gradproof.report import Related
from gradproof.trace import optable

_HIDDEN_WRITE = "a write through this is hidden from autograd"
_NOT_FINITE = "the gradient stops being finite in this call's backward"


@dataclass(eq=False)
class _Step:
    """A call that was given something with a gradient."""

    index: int
    lines: list[Related]  # to show if it is to blame; the first is the call itself
    can_move: bool
    is_suspect: bool  # enough to be blamed when it can't be put to the test
    views: list[tuple[Tensor, int]] = field(default_factory=list)  # results, and their versions


def culprit(point: Point, gap: float = math.inf) -> list[Related]:
    """The last call that passes back a wrong gradient, or nothing if none can be shown to.

    `gap` is how far off a slope is known to be, which tells how closely to look.
    """
    steps = _survey(point, torch.float64)
    found = _last_faulty(steps, point, torch.float64, gap)
    if found is None or not found.is_suspect:  # The fault may lie between two calls.
        later = steps[steps.index(found) + 1 :] if found else steps
        found = next((step for step in later if step.is_suspect and not step.can_move), found)
    return found.lines if found else []


def non_finite_culprit(point: Point, dtype: torch.dtype | None) -> list[Related]:
    """The call whose backward turns a finite gradient into one that isn't."""
    found = _last_faulty(_survey(point, dtype), point, dtype, math.nan)
    return [replace(found.lines[0], label=_NOT_FINITE)] if found else []


def discrete_calls(subject: Rerunner, keys: list[int]) -> list[Related]:
    """The last call that turns values computed from these tensors into integers or booleans."""
    found: list[tuple[Related, list[Tensor]]] = []

    def observe(call: Call, proceed: Proceed) -> Any:
        result = proceed(call)
        made = list(trees.tensors(result))
        if made and not all(map(trees.is_float, made)) and torch.is_grad_enabled():
            if not private.in_transform() and (leaves := graph.leaves_behind(call.tensors)):
                line = Related("the result is discrete, so it has no gradient", site().location)
                found.append((line, leaves))
        return result

    with subject.run(None, observers=[observe]) as run:
        severed = {id(run.copies.copies.get(key)) for key in keys}
    return [line for line, leaves in found if severed.issuperset(map(id, leaves))][-1:]


def _last_faulty(
    steps: list[_Step], point: Point, dtype: torch.dtype | None, gap: float
) -> _Step | None:
    steps = [step for step in steps if step.can_move]

    def fails_from(first: int) -> bool:
        try:
            return _Probe({step.index for step in steps[first:]}).finds_fault(point, dtype, gap)
        except Failed:  # The function can't bear the experiment, which shows nothing.
            return False

    if not fails_from(0):
        return None
    low, high = 0, len(steps)
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if fails_from(middle) else (low, middle)
    return steps[low]


def _survey(point: Point, dtype: torch.dtype | None) -> list[_Step]:
    steps: list[_Step] = []
    counter = itertools.count()

    def observe(call: Call, proceed: Proceed) -> Any:
        index, live = next(counter), [tensor for tensor in call.tensors if is_live(tensor)]
        result = proceed(call)
        if live and (step := _step(index, call, live, result)):
            steps.append(step)
        return result

    point.subject.values(dtype, adjust=point.moved(), observers=[observe])
    for step in steps:  # A write to a view of a moved copy would miss the original.
        if any(private.version(view) != version for view, version in step.views):
            step.can_move = False
            if step.is_suspect:
                step.lines[0] = replace(step.lines[0], label=_HIDDEN_WRITE)
    return steps


def _step(index: int, call: Call, live: list[Tensor], result: Any) -> _Step | None:
    """None for a call that can have no bearing on a gradient."""
    made = list(filter(trees.is_float, trees.tensors(result)))
    needs_identity = call.name.strip("_") in optable.NEEDS_IDENTITY and call.op != "requires_grad"
    if not any((made, call.written, call.op == "set_data", call.escapes, needs_identity)):
        return None
    if call.custom:
        step = _Step(index, custom_calls.blame(call, site()), True, True)
    else:
        label, is_suspect = _describe(call, made)
        step = _Step(index, [Related(label, site().location)], not needs_identity, is_suspect)
    if not call.written:
        memories = set(map(private.storage, live))
        step.views = [(t, private.version(t)) for t in made if private.storage(t) in memories]
    return step


def _describe(call: Call, made: list[Tensor]) -> tuple[str, bool]:
    """What to say if the call is to blame, and whether it is a usual suspect."""
    name = call.name.strip("_")
    if not torch.is_grad_enabled():
        return "`no_grad` stops the gradient, but the value still affects the output", True
    if name == "detach":
        return "this stops the gradient, but the value still affects the output", True
    if name == "register_hook":
        return "this hook changes the gradient", True
    if name in ("grad", "backward"):
        is_cut = bool(made) and not call.kwargs.get("create_graph")
        return "without `create_graph=True`, the result has no gradient of its own", is_cut
    if _leaves_autograd(call, made):
        return "the value leaves autograd here, but still affects the output", True
    return "the gradient that comes back through this call is not its derivative", False


def _leaves_autograd(call: Call, made: list[Tensor]) -> bool:
    is_cut = bool(made) and not any(map(is_live, made)) and not call.name.endswith("_like")
    return is_cut or call.escapes or call.name == "data" or call.op in optable.CONSTRUCTORS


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

    def _moved(self, tensor: Tensor, key: tuple[int, int], step: float) -> Tensor:
        move = self._moves.get(key)
        if move is not None and move.shape != tensor.shape:
            raise Failed("the function took another path")
        return tensor if move is None else tensor + step * move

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
                    return self._moved(tensor, key, step)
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
