"""Takes a loss apart as its author would: into the losses that were added up, with their weights.

Only losses are summands. The sums inside one, as in `(1 + log_var - mu**2).sum()`, stay whole.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Container
from dataclasses import dataclass

from gradproof.checks.terms.records import Key
from gradproof.source.sites import Site
from gradproof.trace import optable
from gradproof.trace.records import Backward, Value, leaves_of

_ADDERS = optable.SUMS | {"stack", "cat"}
_UNARY = optable.RESHAPES | optable.REDUCTIONS | {"neg"}
_LINEAR = _ADDERS | _UNARY | optable.SCALINGS
_MAKE_LOSSES = optable.REDUCTIONS | optable.LOSSES
_SILENT = optable.RESHAPES | {"add"}  # a cast, or the `0 + loss` with which a loop begins


@dataclass(eq=False)
class Summand:
    """One operand of the sum that a backward pass starts from, or the whole of a plain loss."""

    value: Value
    adder: Value | None  # the operation that adds it to the others
    position: int  # among that one's inputs, or among the roots
    sites: tuple[Site, ...]  # those of its weights, outermost first, and then its own
    is_repeated: bool = False  # the same function made another operand, and not in a loop

    @property
    def key(self) -> Key:
        operand = (self.adder.site, self.position) if self.adder and self.is_repeated else None
        return self.sites, operand


def summands_of(backward: Backward) -> list[Summand]:
    """From left to right."""
    losses = _losses(backward)
    uses = Counter(source for value in backward.values for source in value.inputs)
    rounds: Counter[Site] = Counter()
    found: list[Summand] = []
    pending: list[tuple[Value, Value | None, int]] = [
        (root, None, position)
        for position, root in reversed(list(enumerate(backward.roots)))
        if root.scalar and root.in_graph
    ]
    while pending:
        value, adder, position = pending.pop()
        chain = _under_weights(value)
        core = chain[-1]
        is_split = core in losses and _is_sum(core) and not _is_tally(core)
        if is_split and all(uses[each] <= 1 for each in chain):
            rounds.update(each.site for each in chain)
            operands = reversed(list(enumerate(core.inputs)))
            pending += [(source, core, place) for place, source in operands if _counts(source)]
        else:
            rounds.update(each.site for each in chain if each.op == "add")
            found.append(Summand(value, adder, position, _sites(chain, is_whole=adder is None)))
    _mark_repeated([s for s in found if s.adder and _is_written_out(s.adder, rounds)])
    return found


def may_be_summand(value: Value) -> bool:
    """Could it be a loss, or a loss for each example, going by its own operation?"""
    return value.scalar or value.op in _MAKE_LOSSES


def is_loss(value: Value, earlier: Container[Value]) -> bool:
    """Numbers, losses for each example, and what is made of those by adding and weighting."""
    live = (source for source in value.inputs if source.in_graph)
    return may_be_summand(value) or (value.op in _LINEAR and all(s in earlier for s in live))


def _losses(backward: Backward) -> set[Value]:
    losses: set[Value] = set()
    for value in reversed(backward.values):
        if is_loss(value, losses):
            losses.add(value)
    return losses


def _counts(operand: Value) -> bool:
    """A zero to start from is no term. A constant that once had a gradient is one."""
    leaf = operand.leaf
    if operand.in_graph and (leaf is None or leaf.is_parameter or leaf.optimizers):
        return True
    return bool(leaves_of(operand.cuts) or (operand.comparison and operand.comparison.is_measured))


def _is_sum(value: Value) -> bool:
    """PyTorch's own losses and distributions are taken whole."""
    return value.op in _ADDERS and (not value.site.library or value.site.third_party)


def _is_tally(total: Value) -> bool:
    """A vector to which a loop adds one kind of thing, as routers count the use of each expert."""
    if total.scalar or len(total.inputs) != 2:
        return False
    earlier, added = total.inputs
    return earlier.site == total.site and not _is_sum(_under_weights(added)[-1])


def _under_weights(value: Value) -> list[Value]:
    """The value, and each value of which it is a multiple, a sum of elements, or a copy."""
    chain = [value]
    while (inner := _weighted(chain[-1])) is not None:
        chain.append(inner)
    return chain


def _weighted(value: Value) -> Value | None:
    if value.op not in _LINEAR:
        return None
    if value.op in _ADDERS:
        operands = list(filter(_counts, value.inputs))
    else:
        operands = [source for source in value.inputs if source.in_graph]
    if len(operands) != 1 or not operands[0].in_graph:
        return None
    if value.op == "div" and not any(each.op != optable.PYTHON for each in value.inputs[1:]):
        return None  # a number over the value: the other way round is recorded as "mul"
    return None if value.op == "div" and operands[0] is not value.inputs[0] else operands[0]


def _sites(chain: list[Value], is_whole: bool) -> tuple[Site, ...]:
    """Down to the operation that made a loss. What scales a whole loss is no part of its name."""
    end = next((i for i, inner in enumerate(chain[1:]) if not inner.scalar), len(chain) - 1)
    if not chain[0].scalar:
        end = next((i for i, each in enumerate(chain) if may_be_summand(each)), end)
    silent = _SILENT | optable.SCALINGS if is_whole else _SILENT
    return (*(each.site for each in chain[:end] if each.op not in silent), chain[end].site)


def _is_written_out(adder: Value, rounds: Counter[Site]) -> bool:
    return adder.op in optable.SUMS and rounds[adder.site] == 1


def _mark_repeated(summands: list[Summand]) -> None:
    alike = Counter(summand.sites for summand in summands)
    for summand in summands:
        summand.is_repeated = alike[summand.sites] > 1
