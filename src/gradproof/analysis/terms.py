"""The terms of the loss: where each is written, and what it trains."""

from __future__ import annotations

import ast
from collections import Counter
from dataclasses import dataclass

from gradproof.analysis.evidence.analysis import Analysis
from gradproof.analysis.evidence.places import at
from gradproof.analysis.evidence.summands import Key, Summand, summands_of
from gradproof.report import Term
from gradproof.source import syntax
from gradproof.source.location import Location
from gradproof.source.sites import Site
from gradproof.trace import optable
from gradproof.trace.training import union


@dataclass
class _Term:
    """The summands that one piece of code makes for the same optimizers."""

    first: Summand
    leaves: int = 0


def terms(analysis: Analysis) -> list[Term]:
    """None, unless there are several."""
    found = _collect(analysis)
    if len(found) < 2:
        return []
    return [
        Term(location, _modules(analysis, term.leaves))
        for term, location in zip(found, _locations([term.first for term in found]), strict=True)
    ]


def _collect(analysis: Analysis) -> list[_Term]:
    passes = [backward for backward in analysis.trace.backwards if backward.accumulates]
    used: dict[Site, int] = {}
    for backward in passes:
        used[backward.site] = used.get(backward.site, 0) | backward.used
    optimized = union(optimizer.leaves for optimizer in analysis.stepped)
    found: dict[tuple[int, Key], _Term] = {}
    for backward in passes:
        # A generator's loss passes through the critic, whose optimizer never sees that gradient.
        fed = (each.leaves for each in analysis.stepped if each.leaves & used[backward.site])
        audience = union(fed) or optimized
        for summand in summands_of(backward):
            term = found.setdefault((audience, summand.key), _Term(summand))
            term.leaves |= summand.value.leaves & backward.reached & (audience | ~optimized)
    return list(found.values())


def _modules(analysis: Analysis, leaves: int) -> list[str]:
    reached = (leaf for leaf in analysis.shown if leaves >> leaf.index & 1)
    return list(dict.fromkeys(map(analysis.module_of, reached)))


def _locations(summands: list[Summand]) -> list[Location]:
    """For each, the first of its places that it shares with no other."""
    places = [_places(summand) for summand in summands]
    sharers = Counter(place for own in places for place in set(own))
    return [next((place for place in own if sharers[place] == 1), own[0]) for own in places]


def _places(summand: Summand) -> list[Location]:
    value, operand = summand.value, _as_written(summand)
    own = [at(site) for site in summand.sites]
    if value.op == optable.PYTHON:  # its site is that of the sum
        return [at(value.cuts[-1].site)]
    if value.leaf is not None:
        return [*operand, *own]
    return [*own, *operand, *(at(site.library[0]) for site in summand.sites if site.library)]


def _as_written(summand: Summand) -> list[Location]:
    """Its side of the `+`, if there is one."""
    adder = summand.adder
    if adder is None or adder.site.library or len(adder.inputs) != 2:
        return []
    match syntax.node_at(adder.site.instruction):
        case ast.BinOp(left, _, right) | ast.AugAssign(left, _, right):
            side = right if summand.position else left
            return [at(syntax.locate(side, adder.site.instruction.file))]
    return []
