"""Which values of one program's traced step the other program computes too."""

from __future__ import annotations

import bisect
import functools
import itertools
import math
import operator
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from gradproof.comparing.records import FLOAT32, Origin, Totals, Trace, Value
from gradproof.trace import optable

_FINEST = 2e-6  # relative; sums of float32 values that differ by round-off are closer than this


@dataclass(frozen=True)
class _Known:
    totals: Totals
    indices: list[int]  # a value, or all that one call site makes: micro-batches, ranks, heads


class Graph:
    """The values of all ranks, in one list."""

    def __init__(self, traces: list[Trace], epsilon: float = FLOAT32, drift: float = 0.0) -> None:
        """`drift` is how far the two programs' weights are apart before the step."""
        self.values: list[Value] = []
        self.origins: list[Origin] = []  # of each value
        self.events = [(e.what, t.origins[e.origin]) for t in traces[:1] for e in t.events]
        self._ranks, self._epsilon, self._drift = len(traces), epsilon, drift
        groups: dict[object, list[int]] = defaultdict(list)
        for trace in traces:
            first, sites = len(self.values), [repr(origin) for origin in trace.origins]
            for value in trace.values:
                key = sites[value.origin], value.op, value.layer, value.in_backward
                groups[key].append(len(self.values))
                self.values.append(replace(value, parents=[first + p for p in value.parents]))
                self.origins.append(trace.origins[value.origin])
        self.group = {index: group for group in groups.values() for index in group}
        self.losses = [index for index, value in enumerate(self.values) if value.is_loss]
        self._sets = [[index] for index in range(len(self.values))]
        self._sets += [group for group in groups.values() if len(group) > 1]
        self.children: dict[int, list[int]] = defaultdict(list)
        self.of_weights: set[int] = set()  # weights, and what is computed from them alone
        for index, value in enumerate(self.values):
            for parent in value.parents:
                self.children[parent].append(index)
            if value.is_weight or (value.parents and self.of_weights.issuperset(value.parents)):
                self.of_weights.add(index)

    def ancestors(self, indices: Iterable[int], through: Callable[[int], bool]) -> list[int]:
        """These values and what they come from, as long as `through` holds, in order."""
        found, waiting = set(), list(indices)
        while waiting:
            if (index := waiting.pop()) not in found and through(index):
                found.add(index)
                waiting += self.values[index].parents
        return sorted(found)

    def is_layer(self, index: int) -> bool:
        """Does it apply a weight matrix? Both programs must, however they are written."""
        value = self.values[index]
        uses_weight = value.op not in optable.ELEMENTWISE and not self.of_weights.isdisjoint(
            value.parents
        )
        return uses_weight and index not in self.of_weights and value.totals.count > 1

    def counterparts(self, other: Graph, gradients: bool = False) -> dict[int, list[int]]:
        """For each value that the other program has too, the indices there."""
        theirs = sorted(other._known(gradients), key=lambda known: known.totals.absolute)
        sizes = [known.totals.absolute for known in theirs]
        found: dict[int, list[int]] = {}
        for ours in self._known(gradients):
            size, tolerance = ours.totals.absolute, self._tolerance(ours)
            near = (bisect.bisect(sizes, size * (1 + sign * 2 * tolerance)) for sign in (-1, 1))
            start, end = near if size else (0, 1)
            equal = [
                k for k in theirs[start:end][:256] if _are_close(ours.totals, k.totals, tolerance)
            ]
            for index in ours.indices if equal else ():
                found.setdefault(index, [i for known in equal for i in known.indices[:8]])
        return found

    def _known(self, gradients: bool) -> list[_Known]:
        found = []
        fields = ["gradient"] if gradients else ["totals", "used"]
        for indices, field in itertools.product(self._sets, fields):
            values = [self.values[index] for index in indices]
            parts = [part for value in values if (part := getattr(value, field)) and part.count]
            if not parts:
                continue
            totals = functools.reduce(operator.add, parts)
            # Ranks average their gradients, and micro-batches add theirs.
            share = 1 / self._ranks if len(parts) > 1 and (gradients or values[0].is_loss) else 1
            plain, squares = totals.plain * share, totals.squares * share**2
            totals = Totals(totals.count, plain, totals.absolute * share, squares)
            if totals.count == len(parts):
                totals = Totals(1, plain, abs(plain), plain * plain)
            found.append(_Known(totals, indices))
        return found

    def _tolerance(self, known: _Known) -> float:
        value = self.values[known.indices[0]]
        epsilon = max(value.epsilon, self._epsilon if value.layer else FLOAT32)
        return max(_FINEST, 4 * self._drift, epsilon * (0.05 + 2 / math.sqrt(known.totals.count)))


def _are_close(x: Totals, y: Totals, tolerance: float) -> bool:
    return (
        abs(x.absolute - y.absolute) <= tolerance * x.absolute
        and abs(x.plain - y.plain) <= 2 * tolerance * x.absolute
        and abs(x.squares - y.squares) <= 2 * tolerance * x.squares
    )


def is_telling(totals: Totals) -> bool:
    """Scalars, masks and constants agree by chance."""
    is_constant = math.isclose(totals.squares * totals.count, totals.absolute**2, rel_tol=1e-6)
    return totals.count > 1 and not is_constant and not totals.absolute.is_integer()
