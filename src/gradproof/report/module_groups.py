"""Fold a model's many modules into a few groups, keeping apart those that differ."""

from __future__ import annotations

import itertools
import math
import os
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from gradproof.report.coverage import has_gradient
from gradproof.report.model import Parameter, Report

_SHORTEST_RANGE = 3
_STATE_WORDS = {"starved": "no gradient", "reached": "not updated", "idle": "not used"}
_WORST_FIRST = ("starved", "updated", "reached", "idle", "frozen")


@dataclass(frozen=True)
class Group:
    """Modules shown as one, under a label such as `decoder` or `layers.0-11`."""

    label: str
    modules: tuple[str, ...] = field(hash=False)  # there may be thousands
    is_mixed: bool  # unfolding it would show a difference


class _Child(NamedTuple):
    """One branch of the tree of dotted names."""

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
        return sum(map(has_gradient, self.parameters))

    @property
    def states(self) -> list[tuple[str, str]]:
        """Each state, worst first, and the words for it: "updated", or "2 frozen" in a mix."""
        counts: Counter[str] = Counter(p.state for p in self.parameters)
        present = [state for state in _WORST_FIRST if counts[state]]
        words = {state: _STATE_WORDS.get(state, state) for state in present}
        return [(s, f"{counts[s]} {words[s]}" if present[1:] else words[s]) for s in present]

    def norms(self, columns: int) -> list[float | None]:
        """The gradient's norm step by step. A long run keeps the largest of each stretch."""
        norms = combined([p.gradient_norms for p in self.parameters], joint_norm)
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


def combined(
    series: Sequence[Sequence[float | None]], combine: Callable[[list[float]], float]
) -> list[float | None]:
    """One series from several: at each step, `combine` of the numbers that are known."""
    steps = itertools.zip_longest(*series)
    known = ([n for n in step if n is not None and math.isfinite(n)] for step in steps)
    return [combine(step) if step else None for step in known]


def joint_norm(norms: list[float]) -> float:
    return math.hypot(*norms)


def renamed(report: Report, rename: Callable[[str], str]) -> Report:
    """The report with another name for each module, wherever it stands."""
    course = report.course and replace(
        report.course, modules=[replace(m, module=rename(m.module)) for m in report.course.modules]
    )
    return replace(
        report,
        parameters=[replace(p, module=rename(p.module)) for p in report.parameters],
        flow=[replace(f, source=rename(f.source), target=rename(f.target)) for f in report.flow],
        terms=[replace(term, modules=list(map(rename, term.modules))) for term in report.terms],
        course=course,
    )


def with_readable_names(report: Report) -> Report:
    """The layers of a bare `Sequential` are called 0, 1, 2. They get their model's name."""
    models = {p.module: p.model for p in report.parameters}

    def readable(name: str) -> str:
        is_numbered = name.partition(".")[0].isdecimal()
        return f"{models.get(name) or 'model'}.{name}" if is_numbered else name

    return renamed(report, readable)


def by_module(parameters: list[Parameter]) -> dict[str, list[Parameter]]:
    modules: dict[str, list[Parameter]] = {}
    for parameter in parameters:
        modules.setdefault(parameter.module, []).append(parameter)
    return modules


def rows(parameters: list[Parameter], limit: int) -> list[Row]:
    """A table of at most `limit` rows."""
    modules = by_module(parameters)
    kinds = {name: frozenset(p.state for p in owned) for name, owned in modules.items()}
    frozen = tuple(name for name, states in kinds.items() if states == {"frozen"})
    # Under LoRA, the frozen modules would crowd out those that train.
    frozen = frozen if limit < len(kinds) > len(frozen) > 2 else ()
    kinds = {name: states for name, states in kinds.items() if states != {"frozen"} or not frozen}
    room = limit - bool(frozen)
    groups = fold_to_fit(kinds, room, room, lambda name: not kinds[name] <= {"updated", "frozen"})
    groups += [Group(f"({len(frozen):,} frozen modules)", frozen, is_mixed=False)] if frozen else []
    return [Row(g.label, [p for name in g.modules for p in modules[name]]) for g in groups]


def fold_to_fit(
    kinds: Mapping[str, Hashable],
    limit: int,
    mixed_limit: int,
    is_remarkable: Callable[[str], bool],
) -> list[Group]:
    """Like `fold`, but names without dots fit too: the least remarkable share a last group."""
    groups = fold(kinds, limit, mixed_limit)
    if len(groups) <= mixed_limit:
        return groups
    ranked = sorted(groups, key=lambda group: not any(map(is_remarkable, group.modules)))
    shown, hidden = set(ranked[: mixed_limit - 1]), ranked[mixed_limit - 1 :]
    rest = tuple(name for group in hidden for name in group.modules)
    return [*(g for g in groups if g in shown), Group(f"({len(hidden)} more)", rest, is_mixed=True)]


def fold(kinds: Mapping[str, Hashable], limit: int, mixed_limit: int) -> list[Group]:
    """Unfold the tree of dotted names from its root, for as long as there is room.

    A mixed group goes first, and may fill up to `mixed_limit` places.
    Groups of one depth unfold together or not at all, so that layers of one kind look alike.
    """

    def rank(group: Group) -> tuple[bool, int, int]:
        return not group.is_mixed, group.label.count("."), -len(group.modules)

    groups = _top_groups(kinds, limit) if kinds else []
    settled: set[Group] = set()
    while waiting := [g for g in groups if len(g.modules) > 1 and g not in settled]:
        first = min(map(rank, waiting))
        chosen = {group for group in waiting if rank(group) == first}
        groups = _unfold(groups, chosen, kinds, limit if first[0] else mixed_limit)
        settled |= chosen
    return groups


def _top_groups(kinds: Mapping[str, Hashable], limit: int) -> list[Group]:
    """The root's children. A run of like layers that is too long for `limit` becomes two ranges."""
    modules = tuple(kinds)
    halves = _halve(modules, kinds)
    if len(halves) > 1 and len(_children(modules, kinds)) > limit:
        return halves
    return list(_split(modules, kinds))


def _unfold(
    groups: list[Group], chosen: set[Group], kinds: Mapping[str, Hashable], room: int
) -> list[Group]:
    """The groups with the chosen ones opened, as far as there is room."""
    for divide in (_split, _halve):
        parts = (divide(g.modules, kinds) if g in chosen else [g] for g in groups)
        unfolded = list(itertools.islice(itertools.chain.from_iterable(parts), room + 1))
        if len(unfolded) <= room:
            return unfolded
    return groups


def _halve(modules: Sequence[str], kinds: Mapping[str, Hashable]) -> list[Group]:
    """A long run of like layers as two ranges. Anything else stays whole."""
    children = _children(modules, kinds)
    middle = len(children) // 2
    if middle < _SHORTEST_RANGE or len({child.likeness for child in children}) > 1:
        return [_group(modules, kinds)]
    halves = children[:middle], children[middle:]
    return [_group([name for child in half for name in child.modules], kinds) for half in halves]


def _split(modules: Sequence[str], kinds: Mapping[str, Hashable]) -> Iterator[Group]:
    """One group for each child of the modules' common parent, or for each run of like layers."""
    children = _children(modules, kinds)
    for _, alike in itertools.groupby(children, lambda child: child.likeness):
        run = list(alike)
        if _SHORTEST_RANGE <= len(run) < len(children):
            yield _group([name for child in run for name in child.modules], kinds)
        else:
            yield from (_group(child.modules, kinds) for child in run)


def _group(modules: Sequence[str], kinds: Mapping[str, Hashable]) -> Group:
    label = parent(modules)
    children = _children(modules, kinds)
    if len(children) >= _SHORTEST_RANGE and len({child.likeness for child in children}) == 1:
        numbers = sorted(int(child.name) for child in children)
        label.append(f"{numbers[0]}-{numbers[-1]}")
        return Group(".".join(label), tuple(modules), is_mixed=False)
    is_mixed = len({kinds[name] for name in modules}) > 1
    return Group(".".join(label) or "(model)", tuple(modules), is_mixed)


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
    return os.path.commonprefix([f"{name}." for name in modules]).split(".")[:-1]
