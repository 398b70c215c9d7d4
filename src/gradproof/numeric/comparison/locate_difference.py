"""The lines that may explain why two functions differ: broadcasts, cuts, and where they part."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from gradproof._torch import trees
from gradproof.numeric import floats
from gradproof.numeric.comparison.pair import Pair, weights
from gradproof.numeric.comparison.steps import Steps, related
from gradproof.numeric.errors import Failed, call_theirs
from gradproof.numeric.rerun.function_mode import Call, Proceed, site
from gradproof.numeric.rerun.rerunner import Rerunner, Values
from gradproof.numeric.results import Comparison
from gradproof.numeric.verification import locate_call
from gradproof.numeric.verification.directions import Directions
from gradproof.numeric.verification.finite_differences import Point
from gradproof.numeric.verification.stop_gradients import Holds
from gradproof.report import Related
from gradproof.source.sites import Instruction
from gradproof.trace import optable

Shape = tuple[int, ...]

_MOST_REPAIRS = 24


@dataclass(frozen=True)
class _Broadcast:
    """An operation that stretched some of its operands."""

    where: Instruction
    shapes: tuple[Shape, ...]

    @property
    def result(self) -> Shape:
        return tuple(torch.broadcast_shapes(*self.shapes))

    @property
    def all_grow(self) -> bool:
        """As when a column meets a vector. Two explicit axes, `a[:, None] - b[None]`, are meant."""
        shapes = [shape for shape in self.shapes if _count(shape) > 1]
        ranks_differ = len(set(map(len, shapes))) > 1
        return ranks_differ and all(_count(shape) < _count(self.result) for shape in shapes)

    def repairs(self) -> Iterator[tuple[int, Shape]]:
        """Each operand that is stretched, with each other way to line it up."""
        for place, shape in enumerate(self.shapes):
            if 1 < _count(shape) < _count(self.result):
                yield from ((place, other) for other in self._other_alignments(shape))

    def _other_alignments(self, shape: Shape) -> Iterator[Shape]:
        sizes = [size for size in shape if size > 1]
        for axes in itertools.combinations(range(len(self.result)), len(sizes)):
            other = tuple(n if axis in axes else 1 for axis, n in enumerate(self.result))
            is_new = other != (1,) * (len(other) - len(shape)) + shape
            if is_new and [self.result[axis] for axis in axes] == sizes:
                yield other

    def line(self, side: Rerunner, remedy: str = "") -> Related:
        shapes = " and ".join(map(str, self.shapes))
        label = f"in {side.name}, shapes {shapes} broadcast to {self.result}{remedy}"
        return Related(label, self.where.location)


_Suspect = tuple[Rerunner, _Broadcast, Values]  # the last is what the other function gives


def add_first_difference(pair: Pair, result: Comparison) -> None:
    """For the verdict `different`: say if the weights differ, or else where the values first do."""
    if pair.unequal:
        result.reason = (
            f"f and g start from different weights, in {pair.f.names_of(pair.unequal)}. Load the "
            f"same state_dict into both to compare their code. As they are, {result.reason}"
        )
        return
    returned = pair.forms["f"].dtypes
    differing = [found for found in result.differences if found.name in returned]
    if result.differences and not differing:  # only gradients do, or changed tensors
        return
    dtype = torch.float64 if "float64" in result.gaps else None
    tolerance = 1e-6 if dtype else 2.0 ** (2 - min(floats.bits(pair.coarsest), 20))
    for found in differing:
        size = floats.norm(pair.native.f[found.name])
        gap = floats.norm(found.gap) / size if size else 0
        tolerance = min(tolerance, gap / (100 if dtype else 4) or tolerance)
    with suppress(Failed):  # The verdict stands without a line.
        f, g = Steps(pair.f, dtype), Steps(pair.g, dtype)
        firsts = {"g": g.first_unmatched(f, tolerance), "f": f.first_unmatched(g, tolerance)}
        steps = {name: step for name, step in firsts.items() if step}
        result.module = next((step.module for step in steps.values() if step.module), None)
        if result.module:
            result.reason += f"; f and g first differ in {result.module}"
        if not result.lines:
            names = {step.lines: name for name, step in steps.items()}
            for lines, name in names.items():
                is_shared = len(names) < len(steps)
                label = "f and g first differ" if is_shared else f"{name} first differs"
                result.lines += related(lines, f"{label} here")


def broadcasts(pair: Pair, *, repair: bool = True) -> list[Related]:
    """The broadcast whose repair makes the outputs agree; failing that, those that look wrong."""
    try:
        (f, in_f), (g, in_g) = _survey(pair.f), _survey(pair.g)
    except Failed:  # It can't run in float64.
        return []
    own = [(pair.g, found, f) for found in in_g if found not in in_f]
    own += [(pair.f, found, g) for found in in_f if found not in in_g]
    own.sort(key=lambda entry: not entry[1].all_grow)
    limit = 1e-6 * min(_gap(f, g), max(map(floats.largest, f.values()), default=0.0))
    proved = _proved(own, limit) if repair and f else []
    return proved or _suspicious(own)


def _suspicious(suspects: list[_Suspect]) -> list[Related]:
    return [found.line(side) for side, found, _ in suspects if found.all_grow][:3]


def _proved(suspects: list[_Suspect], limit: float) -> list[Related]:
    trials = ((*entry, way) for entry in suspects for way in entry[1].repairs())
    for side, found, target, (place, shape) in itertools.islice(trials, _MOST_REPAIRS):
        with suppress(Failed):
            if _gap(_repaired(side, found, place, shape), target) <= limit:
                return [
                    found.line(side, f"; with {found.shapes[place]} as {shape}, the outputs agree")
                ]
    return []


def cuts(pair: Pair) -> list[Related]:
    """Where a function's gradient stops being its derivative, apart from stops that both make."""
    lines = []
    with suppress(Failed):  # The verdict stands without a line.
        in_f, in_g = (set(map(_text, _point(pair, s, set()).stops.found)) for s in (pair.f, pair.g))
        for side in (pair.f, pair.g):
            found = locate_call.culprit(_point(pair, side, in_f & in_g))
            lines += [replace(line, label=f"in {side.name}, {line.label}") for line in found]
    places = [line.location for line in lines]
    return [line for line in lines if places.count(line.location) == 1]


def _point(pair: Pair, side: Rerunner, held: set[str]) -> Point:
    """A point off every kink. Whole tensors of round numbers may be labels, so they stay."""
    keys = [keys[side is pair.g] for keys in pair.shared.values()]
    movable = [key for key in keys if not floats.is_round(trees.real(side.tensors[key])).all()]
    offset = Directions(side, movable or keys).offset(inward=True)
    with side.run() as run:
        chosen = {path: weight.double() for path, weight in weights(run.outputs).items()}
    return Point(side, chosen, Holds(lambda where: _text(where) in held), offset)


def _text(where: Instruction) -> str:
    at = where.location
    return at.source[at.column - 1 : at.end_column - 1 if at.line == at.end_line else None] or str(
        at
    )


def _identify(call: Call) -> _Broadcast | None:
    if call.op not in optable.COMBINES_ELEMENTS:
        return None
    shapes = tuple(tuple(tensor.shape) for tensor in call.tensors)
    is_stretched = len({shape for shape in shapes if _count(shape) > 1}) > 1
    return _Broadcast(site(), shapes) if is_stretched else None


def _survey(side: Rerunner) -> tuple[Values, list[_Broadcast]]:
    found: dict[_Broadcast | None, None] = {}

    def observe(call: Call, proceed: Proceed) -> Any:
        found[_identify(call)] = None
        return proceed(call)

    return side.values(observers=[observe]), [entry for entry in found if entry]


def _repaired(side: Rerunner, broadcast: _Broadcast, place: int, shape: Shape) -> Values:
    def observe(call: Call, proceed: Proceed) -> Any:
        if _identify(call) != broadcast:
            return proceed(call)
        places = itertools.count()

        def reshape(tensor: Tensor) -> Tensor:
            return call_theirs(tensor.reshape, shape) if next(places) == place else tensor

        args, kwargs = trees.replace(reshape, (call.args, call.kwargs))
        return proceed(replace(call, args=args, kwargs=kwargs))

    return side.values(observers=[observe])


def _gap(a: Values, b: Values) -> float:
    a, b = ({path: value.squeeze() for path, value in side.items()} for side in (a, b))
    if not floats.resemble(a, b):
        return torch.inf
    return max((floats.largest(floats.difference(a[path], b[path])) for path in a), default=0.0)


def _count(shape: Shape) -> int:
    return torch.Size(shape).numel()
