"""Fold a model's many modules into a few groups, keeping apart those that differ."""

from __future__ import annotations

import itertools
import math
import os
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from gradproof.report.model import Parameter

_SHORTEST_RANGE = 3
_WORST_FIRST = ("starved", "updated", "reached", "idle", "frozen")


@dataclass(frozen=True)
class Group:
    """Modules shown as one, under a label such as `decoder` or `layers.0-11`."""

    label: str
    modules: tuple[str, ...]
    is_mixed: bool  # unfolding it would show a difference


class _Child(NamedTuple):
    name: str
    modules: list[str]
    likeness: Hashable  # numbered layers are alike if they hold the same kinds of module


@dataclass(frozen=True)
class Row:
    """What the parameters of one group have in common."""

    label: str
    parameters: list[Parameter]

    @property
    def reached(self) -> int:
        return sum(p.reached and p.state != "starved" for p in self.parameters)

    @property
    def states(self) -> list[tuple[str, str]]:
        """Each state, worst first, and the words for it: "updated", or "2 starved" in a mix."""
        counts: Counter[str] = Counter(p.state for p in self.parameters)
        present = [state for state in _WORST_FIRST if counts[state]]
        return [(s, f"{counts[s]} {s}" if len(present) > 1 else s) for s in present]

    def norms(self, columns: int) -> list[float | None]:
        """The gradient's norm step by step. A long run keeps the largest of each stretch."""
        steps = itertools.zip_longest(*(p.gradient_norms for p in self.parameters))
        known = [[n for n in step if n is not None and math.isfinite(n)] for step in steps]
        norms = [math.hypot(*step) if step else None for step in known]
        if len(norms) <= columns:
            return norms
        bounds = [len(norms) * column // columns for column in range(columns + 1)]
        return [
            max((n for n in norms[start:end] if n is not None), default=None)
            for start, end in itertools.pairwise(bounds)
        ]

    @property
    def last_norm(self) -> float | None:
        steps = max(len(p.gradient_norms) for p in self.parameters)
        return next((norm for norm in reversed(self.norms(steps)) if norm is not None), None)


def by_module(parameters: list[Parameter]) -> dict[str, list[Parameter]]:
    modules: dict[str, list[Parameter]] = {}
    for parameter in parameters:
        modules.setdefault(parameter.module, []).append(parameter)
    return modules


def rows(parameters: list[Parameter], limit: int) -> list[Row]:
    """A table of at most `limit` rows."""
    modules = by_module(parameters)
    kinds = {name: frozenset(p.state for p in owned) for name, owned in modules.items()}
    table = [
        Row(group.label, [p for name in group.modules for p in modules[name]])
        for group in fold(kinds, limit, limit)
    ]
    if len(table) <= limit:
        return table
    # Names without dots cannot be folded, so the least remarkable share the last row.
    ranked = sorted(table, key=lambda row: row.states[0][0] in ("updated", "frozen"))
    shown = {id(row) for row in ranked[: limit - 1]}
    rest = [p for row in ranked[limit - 1 :] for p in row.parameters]
    return [
        *(row for row in table if id(row) in shown),
        Row(f"({len(table) - len(shown)} more)", rest),
    ]


def fold(kinds: Mapping[str, Hashable], limit: int, mixed_limit: int) -> list[Group]:
    """Unfold the tree of dotted names from its root, for as long as there is room.

    A mixed group goes first, and may fill up to `mixed_limit` places.
    Groups of one depth unfold together or not at all, so that twin layers look alike.
    """

    def rank(group: Group) -> tuple[bool, int, int]:
        return not group.is_mixed, group.label.count("."), -len(group.modules)

    if not kinds:
        return []
    groups = _split(tuple(kinds), kinds)
    settled: set[Group] = set()
    while waiting := [g for g in groups if len(g.modules) > 1 and g not in settled]:
        first = min(map(rank, waiting))
        chosen = {g: _split(g.modules, kinds) for g in waiting if rank(g) == first}
        unfolded = [part for group in groups for part in chosen.get(group, [group])]
        if len(unfolded) <= (limit if first[0] else mixed_limit):
            groups = unfolded
        else:
            settled.update(chosen)
    return groups


def _split(modules: Sequence[str], kinds: Mapping[str, Hashable]) -> list[Group]:
    """One group for each child of the modules' common parent, or for each run of like layers."""
    children = _children(modules, kinds)
    groups = []
    for _, alike in itertools.groupby(children, lambda child: child.likeness):
        run = list(alike)
        if _SHORTEST_RANGE <= len(run) < len(children):
            groups.append(_group([name for child in run for name in child.modules], kinds))
        else:
            groups += [_group(child.modules, kinds) for child in run]
    return groups


def _group(modules: Sequence[str], kinds: Mapping[str, Hashable]) -> Group:
    label = parent(modules)
    children = _children(modules, kinds)
    if len(children) >= _SHORTEST_RANGE and len({child.likeness for child in children}) == 1:
        numbers = sorted(int(child.name) for child in children)
        label.append(f"{numbers[0]}-{numbers[-1]}")
        return Group(".".join(label), tuple(modules), is_mixed=False)
    is_mixed = len({kinds[name] for name in modules}) > 1
    name = ".".join(label) or "(model)"
    return Group(f"layer {name}" if name.isdecimal() else name, tuple(modules), is_mixed)


def _children(modules: Sequence[str], kinds: Mapping[str, Hashable]) -> list[_Child]:
    depth = len(parent(modules))
    members: dict[str, list[str]] = {}
    for module in modules:
        members.setdefault("".join(module.split(".")[depth : depth + 1]), []).append(module)
    if len(members) == 1:  # a lone module, or names that differ only in their dots
        members = {module: [module] for module in modules}
    return [
        _Child(name, inside, frozenset(kinds[m] for m in inside) if name.isdecimal() else name)
        for name, inside in members.items()
    ]


def parent(modules: Sequence[str]) -> list[str]:
    """The parts of a dotted name that all these modules share."""
    return list(os.path.commonprefix([name.split(".") for name in modules]))
