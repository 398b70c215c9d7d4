"""The single numbers with a history through which no backward pass ever went."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from gradproof.analysis.cut_uses import has_weights, summands
from gradproof.analysis.facts import Analysis
from gradproof.source import dataflow, readers, syntax
from gradproof.source.sites import Site
from gradproof.trace import optable
from gradproof.trace.records import Scalar, Value

_SCORES = optable.LOSSES | {"log", "log1p", "log_softmax", "log_sigmoid", "softplus", "logsumexp"}
_STATISTICS = (
    optable.REDUCTIONS
    | optable.RESHAPES
    | optable.SELECTIONS
    | optable.ACTIVATIONS - {"abs", "softplus", "log_sigmoid"}
    | optable.LAYERS
    | {"max", "min", "amax", "amin", "std", "var", "median"}
)


@dataclass
class Dropped:
    """One line's results. The properties speak of the first."""

    analysis: Analysis
    site: Site
    step: int
    values: list[Value]

    @property
    def leaves(self) -> int:
        return self.values[0].leaves

    @cached_property
    def own(self) -> list[Value]:
        return _own_part(self.values[0])

    @property
    def is_loss(self) -> bool:
        """Does it compare, take a likelihood, or ask another optimizer's network for a score?"""
        operands = (s for v in self.own if v.op in optable.MAGNITUDES for s in v.inputs)
        compares = any(source.op == "sub" for source in operands)
        holders = [each for each in self.analysis.stepped if each.leaves & self.leaves]
        is_judged = len(holders) > 1 and any(map(has_weights, self.own))
        return compares or is_judged or any(value.op in _SCORES for value in self.own)

    @property
    def is_statistic(self) -> bool:
        return all(value.op in _STATISTICS for value in self.own)

    @property
    def adds_nothing(self) -> bool:
        """Is it made of losses that were backpropagated, as a perplexity or a running total is?"""
        return all(value.scalar for value in self.own) and all(
            source.scalar and source.leaf is None
            for value in self.own
            for source in value.inputs
            if source.in_graph
        )

    @property
    def has_a_way_in(self) -> bool:
        """Does the source lead it to a backward, by a branch that has not been taken so far?"""
        calls = (syntax.node_at(b.site.instruction) for b in self.analysis.trace.backwards)
        flows_from = dataflow.flows_from(call for call in calls if isinstance(call, ast.Call))
        return syntax.node_at(self.site.instruction) in flows_from

    @property
    def is_read(self) -> bool:
        return any(value.looked_at for value in self.values) or readers.is_read(self.site)

    @property
    def is_awaited(self) -> bool:
        """Was it computed on some steps only? Then it may be an evaluation, or be piling up."""
        return len(self.values) < 2

    @property
    def backpropagated_part(self) -> Value | None:
        """For a sum: the summand that was a loss by itself, if another summand is in no loss."""
        roots = {root.site for b in self.analysis.trace.backwards for root in b.roots}
        parts, used, unused = [self.values[0]], [], []
        for value in parts:
            inner = [each for each in summands(value) if each.in_graph and each.scalar]
            if value.first_backward:
                used += [value] if value.site in roots else []
            elif inner:
                parts += inner
            elif value.leaves & self.analysis.expected_to_train and value.leaf is None:
                unused.append(value)
        return used[0] if used and unused else None


def dropped_scalars(analysis: Analysis) -> Iterator[Dropped]:
    """Only the last of a chain, and none that was cut on its way into a loss."""
    trace = analysis.trace
    unused = [each for each in trace.scalars.values() if _is_unused(each)]
    cut = {serial for each in trace.cuts_reaching_loss.values() for serial in each.near}
    cut_sites = {entry.cut.site.instruction for entry in analysis.entries}
    cut |= {serial for entry in analysis.entries for serial in entry.cut.near}
    inner = {
        value.site
        for scalar in unused
        for _, sample in scalar.samples
        for value in _own_part(sample)[1:]
        if value.site is not sample.site
    }
    for scalar in unused:
        values = [value for _, value in scalar.samples]
        is_cut = scalar.site.instruction in cut_sites or any(v.serial in cut for v in values)
        # A distribution normalises its arguments, whether or not anything asks for the result.
        is_inner = any(frame.function == "__init__" for frame in scalar.site.library)
        if values[0].site not in inner and not (is_cut or is_inner or scalar.site.third_party):
            yield Dropped(analysis, scalar.site, scalar.samples[0][0], values)


def overwritten_scalars(analysis: Analysis) -> Iterator[Dropped]:
    """The results of a loop's rounds, of which the last alone is backpropagated."""
    trained = {value.site for b in analysis.trace.backwards if b.count > 1 for value in b.values}
    for site, scalar in analysis.trace.scalars.items():
        lost = [
            value for _, value in scalar.samples if not (value.first_backward or value.looked_at)
        ]
        if site in trained and len(lost) > 1 and readers.is_read_after_its_loop_only(scalar.site):
            yield Dropped(analysis, scalar.site, scalar.samples[0][0], lost)


def _is_unused(scalar: Scalar) -> bool:
    is_repeated = scalar.last_step > scalar.samples[0][0]
    return is_repeated and not any(value.first_backward for _, value in scalar.samples)


def _own_part(scalar: Value) -> list[Value]:
    """It, and the values behind it that are in no loss's graph."""
    own, seen = [scalar], {scalar}
    for value in own:
        for source in value.inputs:
            if source.in_graph and not (source.first_backward or source.leaf or source in seen):
                seen.add(source)
                own.append(source)
    return own
