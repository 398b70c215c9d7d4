"""The terms of the loss: where each is written, and what it trains."""

from __future__ import annotations

import ast
import math
from collections import Counter
from dataclasses import dataclass, field, replace

from gradproof.analysis.facts import Analysis
from gradproof.analysis.places import at
from gradproof.checks.terms.records import Key, Part, Terms
from gradproof.checks.terms.summands import Summand, summands_of
from gradproof.report import Report, Term, wording
from gradproof.report.paths import shorten
from gradproof.source import syntax
from gradproof.source.location import Location
from gradproof.source.sites import Site
from gradproof.trace import optable
from gradproof.trace.training import bits, union

_FAR_LARGER = 100  # the ratio of two gradient norms
_OPPOSED = -0.5  # a cosine


@dataclass
class _Term:
    """The summands that one piece of code makes for the same optimizers."""

    first: Summand
    audience: int  # the leaves of those optimizers; 0 if none has stepped
    leaves: int = 0
    parts: set[Part] = field(default_factory=set)

    @property
    def step(self) -> int:
        """The one in which it was measured, or 0."""
        is_whole = not any(part.obstacle for part in self.parts)
        return max((part.step for part in self.parts if is_whole), default=0)

    @property
    def measured(self) -> list[Part]:
        return [part for part in self.parts if part.step == self.step]


def add_to(report: Report, analysis: Analysis) -> Report:
    if analysis.trace.first_step > 1:  # a guard keeps the terms of its first steps
        return report
    unobserved = dict.fromkeys([*report.unobserved, *_unmeasured(analysis)])
    # Where the rules saw no damage, a summand that reaches nothing is a constant, and no term.
    terms = _terms(analysis, with_constants=report.verdict != "ok")
    return replace(report, terms=terms, unobserved=list(unobserved))


def _terms(analysis: Analysis, with_constants: bool) -> list[Term]:
    """None, unless there are several or they were measured."""
    found = [t for t in _collect(analysis) if with_constants or _modules(analysis, t.leaves)]
    if len(found) < 2 and not any(term.step for term in found):
        return []
    listed = []
    for term, location in zip(found, _locations(found), strict=True):
        plain = Term(location, _modules(analysis, term.leaves))
        listed.append(_with_numbers(analysis, plain, term, found) if term.step else plain)
    return listed


def _unmeasured(analysis: Analysis) -> list[str]:
    """Under `--terms`, why some have no numbers."""
    if not analysis.trace.run_records[Terms].is_asked_for:
        return []
    found = _collect(analysis)
    places: dict[str, list[str]] = {}
    for term, location in zip(found, _locations(found), strict=True):
        if not term.step:
            last = max((part.last_seen for part in term.parts), default=1)
            missed = f"no pass came in the last watched step; --steps {last} ends on one"
            reason = next((part.obstacle for part in term.parts if part.obstacle), missed)
            places.setdefault(reason, []).append(wording.place(shorten(location)))
    if analysis.trace.backward_calls and not found:
        return ["the size of the loss terms: no backward() started from a single number"]
    return [
        f"the size of the loss terms at {wording.some(list(dict.fromkeys(where)), 3)}: {reason}"
        for reason, where in places.items()
    ]


def _with_numbers(analysis: Analysis, plain: Term, term: _Term, found: list[_Term]) -> Term:
    """It is held against the terms that the same optimizers applied in the same step."""
    own = term.measured
    peers = [
        t for t in found if t is not term and (t.audience, t.step) == (term.audience, term.step)
    ]
    rest = [part for peer in peers for part in peer.measured]
    # Without an optimizer, or where it holds master copies, all that gets a gradient counts.
    is_direct = any(each.leaves & term.audience for each in (term, *peers))
    counted = term.audience if is_direct else bits(analysis.shown)
    squares, rest_squares = _products(own, own, counted), _products(rest, rest, counted)
    norm, rest_norm = _root(squares.total()), _root(rest_squares.total())
    cosine = (
        _products(own, rest, counted).total() / (norm * rest_norm) if norm and rest_norm else None
    )
    by_module = _by_module(analysis, squares)
    values = [part.value for part in own]
    return replace(
        plain,
        value=None if None in values else sum(filter(None, values), 0.0),
        gradient_norm=norm,
        cosine=cosine and min(max(cosine, -1.0), 1.0),
        shares=[by_module[module] / norm**2 for module in plain.modules] if norm else [],
        note=_note(squares, rest_squares, cosine) if plain.modules else None,
    )


def _by_module(analysis: Analysis, squares: Counter[int]) -> Counter[str]:
    by_module: Counter[str] = Counter()
    for index, square in squares.items():
        by_module[analysis.module_of(analysis.trace.leaves[index])] += square
    return by_module


def _products(left: list[Part], right: list[Part], leaves: int) -> Counter[int]:
    """Of the two sums of gradients, by the index of the leaf."""
    total: Counter[int] = Counter()
    for one in left:
        for other in right:
            total.update(one.products.get(other, {}))
    return Counter({index: product for index, product in total.items() if leaves >> index & 1})


def _root(square: float) -> float:
    return 0.0 if square < 0 else math.sqrt(square)  # parts that cancel can round to below zero


def _note(own: Counter[int], rest: Counter[int], cosine: float | None) -> str | None:
    """Sizes count only where terms meet: one that has a module to itself trains it."""
    if not math.isfinite(own.total() + rest.total()):
        return None
    reached = [index for index, square in own.items() if square > 0]
    if not reached:
        return "its gradient is zero in this step"
    shared = [index for index in reached if rest[index] > 0]
    if not shared:
        return None
    ratio = math.sqrt(sum(own[index] for index in shared) / sum(rest[index] for index in shared))
    if ratio > _FAR_LARGER:
        return f"it drowns the rest: where they meet, its gradient is {ratio:,.0f} times theirs"
    if ratio < 1 / _FAR_LARGER:
        extent = "" if len(shared) == len(reached) else " on the parameters that it shares"
        return (
            f"it is negligible{extent}: the gradient of the rest is {1 / ratio:,.0f} times its own"
        )
    if cosine is not None and cosine < _OPPOSED:
        return "it opposes the rest: a step that lowers them raises this term"
    return None


def _collect(analysis: Analysis) -> list[_Term]:
    passes = [backward for backward in analysis.trace.backwards if backward.accumulates]
    used: dict[Site, int] = {}
    for backward in passes:
        used[backward.site] = used.get(backward.site, 0) | backward.used
    optimized = union(optimizer.leaves for optimizer in analysis.stepped)
    idle = union(each.leaves for each in analysis.stepped if not each.leaves & union(used.values()))
    found: dict[tuple[int, Key], _Term] = {}
    for backward in passes:
        # A generator's loss passes through the critic, whose optimizer never sees that gradient.
        fed = (each.leaves for each in analysis.stepped if each.leaves & used[backward.site])
        audience = union(fed) or idle or optimized
        for summand in summands_of(backward):
            term = found.setdefault((audience, summand.key), _Term(summand, audience))
            reached = backward.reached & ~(analysis.never_nonzero & analysis.not_training)
            term.leaves |= summand.value.leaves & reached & (audience | ~optimized)
            if part := analysis.trace.run_records[Terms].parts.get((backward.site, summand.key)):
                term.parts.add(part)
    return list(found.values())


def _modules(analysis: Analysis, leaves: int) -> list[str]:
    reached = (leaf for leaf in analysis.shown if leaves >> leaf.index & 1)
    return list(dict.fromkeys(map(analysis.module_of, reached)))


def _locations(found: list[_Term]) -> list[Location]:
    """For each, the first of its places that it shares with no other."""
    places = [_places(term.first) for term in found]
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
