"""A loss is computed and never backpropagated, or one of its terms is a constant.

It is an error when parameters get no gradient because their loss is dropped, and a deliberate stop-
gradient closes their other path. It is a warning when they get one from elsewhere, but the result
is never read, or is overwritten by the next round of a loop, or is a total of which only a part is
backpropagated, or is the main loss beside a penalty that is backpropagated alone. A term that
compares two tensors, neither of which comes from anything that trains, is a warning too.

Bad:

```python
import torch

model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(3):
    loss = model(torch.randn(8, 4)).square().mean()
    loss.add(0.01 * model.weight.abs().sum())  # <- here
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
```

Fixed:

```python
import torch

model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(3):
    loss = model(torch.randn(8, 4)).square().mean()
    loss = loss + 0.01 * model.weight.abs().sum()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
```

Deliberate: a value that is only logged. If it is computed like a loss, with a history, it is a
note.
"""

from __future__ import annotations

from collections.abc import Iterator

from gradproof.analysis.claims import Claim, Damage, Traits
from gradproof.analysis.cut_uses import CutUse, Role, has_weights, split_loss
from gradproof.analysis.facts import Analysis
from gradproof.analysis.places import also, at
from gradproof.checks.losses.dropped import (
    Dropped,
    dropped_scalars,
    overwritten_scalars,
)
from gradproof.report import Related
from gradproof.source.location import Location
from gradproof.trace import optable
from gradproof.trace.records import (
    STATED,
    Backward,
    behind,
    leaves_of,
)

TRAITS = Traits(order=40)

_NEVER_USED = "a loss is computed and never backpropagated"
_ADD_IT = "add it to the loss that is backpropagated"
_HIDES_A_DROP = {Role.TARGET, Role.LOSS_WEIGHT, Role.SHIFT, Role.OTHER}


def find(analysis: Analysis) -> Iterator[Claim]:
    trace = analysis.trace
    if analysis.stepped and trace.backward_calls > 1 and not trace.crash:
        yield from map(_overwritten, overwritten_scalars(analysis))
        for dropped in dropped_scalars(analysis):
            if claim := _judge(analysis, dropped):
                claim.step = analysis.onset(claim.leaves) or dropped.step
                yield claim
    yield from _constant_terms(analysis)


def _overwritten(dropped: Dropped) -> Claim:
    label = "each round of the loop overwrites the result of the one before"
    fix = "add them up with +=, or call backward() in the loop; if the last is meant, move this out"
    leaves = dropped.leaves & dropped.analysis.expected_to_train
    is_sure = dropped.is_loss and not (dropped.site.third_party or dropped.adds_nothing)
    damage: Damage = Damage.PARTIAL if is_sure else Damage.NONE
    return Claim(
        damage, at(dropped.site), _NEVER_USED, label, fix, leaves=leaves, step=dropped.step
    )


def _judge(analysis: Analysis, dropped: Dropped) -> Claim | None:
    where, leaves = at(dropped.site), dropped.leaves & analysis.expected_to_train
    if not leaves:
        return None
    starved = leaves & analysis.starved
    may_be_meant = dropped.is_awaited or (analysis.trace.is_test and dropped.is_read)
    if starved and dropped.is_loss and not may_be_meant:
        return _starves(analysis, where, starved)
    zeros = analysis.never_nonzero & ~analysis.cancelling_biases
    if leaves & (analysis.starved | zeros) or dropped.adds_nothing:
        return None
    claim = Claim(Damage.PARTIAL, where, _NEVER_USED, "", _ADD_IT, leaves=leaves)
    if (part := dropped.backpropagated_part) is not None and not dropped.has_a_way_in:
        claim.label, claim.fix = "only a part of this sum is", "call backward() on this sum"
        claim.related = also("the part that is backpropagated is computed", part.site)
    elif dropped.is_loss and (penalty := _lone_penalty(analysis, leaves)):
        claim.label = "its parameters train on a penalty alone"
        claim.related = also("the penalty is backpropagated", penalty.site)
    elif not dropped.is_read and not dropped.is_statistic:
        claim.label, claim.fix = "nothing reads this result", f"{_ADD_IT}, or remove it"
    elif dropped.is_loss:
        claim.damage, claim.label = Damage.NONE, "it has a history, and no backward follows it"
        claim.fix = f"nothing, if it is only for the log; otherwise {_ADD_IT}"
    else:
        return None
    return claim


def _starves(analysis: Analysis, where: Location, starved: int) -> Claim | None:
    label = "this loss is never backpropagated"
    claim = Claim(Damage.SEVERE, where, "no gradient", label, f"{_ADD_IT}, or call its backward()")
    claim.leaves, claim.verb, claim.stop = starved, "get", Related(label, where)
    if any(entry.cut.leaves & starved for entry in analysis.entries):
        return claim if _is_the_cause(analysis, starved) else None
    if any(not each.trained & ~starved for each in analysis.stepped):
        return None  # an optimizer finds nothing at all, which step-order reports
    claim.rule = "unused-parameter"  # with no cut to clear of the blame, that is all there is to it
    return claim


def _is_the_cause(analysis: Analysis, starved: int) -> bool:
    """It is, unless they also have a way into the loss that only an accident has closed."""
    return all(
        entry.role in _HIDES_A_DROP
        or (entry.cut.kind in STATED and entry.role is Role.INPUT and _is_judged(analysis, entry))
        for entry in analysis.entries
        if entry.cut.leaves & starved
    )


def _is_judged(analysis: Analysis, entry: CutUse) -> bool:
    """Does the cut lie between two optimizers, as between a generator and its critic?"""
    used = entry.backward.used
    return not any(
        each.leaves & used and each.leaves & entry.cut.leaves for each in analysis.stepped
    )


def _lone_penalty(analysis: Analysis, leaves: int) -> Backward | None:
    """The pass that trains the leaves, if none does so by what they make of the data."""
    passes = [b for b in analysis.trace.backwards if b.accumulates and b.used & leaves]
    is_lone = passes and not any(_depends_on_data(backward, leaves) for backward in passes)
    return passes[0] if is_lone else None


def _depends_on_data(backward: Backward, leaves: int) -> bool:
    """Is it more than a penalty on their weights, or on the size of their first derivative?"""
    open_to = set(backward.roots)
    for value in backward.values:
        if value not in open_to:
            continue
        if value.op == optable.GRADIENT:
            if any(each.op == optable.GRADIENT for each in behind(value.inputs)):
                return True  # a differential equation
            continue
        meets_data = any(not (source.leaves & leaves or source.scalar) for source in value.inputs)
        is_opaque = value.op in (optable.UNSEEN, optable.FUNCTION)
        if value.leaves & leaves and (meets_data or is_opaque or has_weights(value)):
            return True
        open_to.update(value.inputs)
    return False


def _constant_terms(analysis: Analysis) -> Iterator[Claim]:
    meant = analysis.expected_to_train | analysis.has_gradient
    for backward in analysis.trace.backwards:
        for consumer, term in split_loss(backward, analysis.trained_by(backward))[1]:
            found = term.comparison
            if consumer and found and found.is_measured and not leaves_of(term.cuts) & meant:
                yield Claim(
                    Damage.PARTIAL,
                    at(found.site),
                    "a loss term is a constant",
                    "neither side comes from a parameter that trains",
                    "compare the target with the output of the model that should learn",
                    excuse="it may be there for the log"
                    * (found.one_sided or found.site.third_party),
                    related=also("it is added to the loss", consumer.site),
                    step=backward.step,
                )
