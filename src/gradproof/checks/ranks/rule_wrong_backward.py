"""Values that pass to other ranks in the forward pass, while no gradient passes back.

That is right where the ranks share one loss, as the parts of a split layer do. It is wrong where
each has its own loss and a wrapper averages their gradients, unless the program makes up for it.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

from gradproof.analysis.claims import Claim, Damage
from gradproof.analysis.cut_uses import consumers_of
from gradproof.analysis.facts import Analysis
from gradproof.analysis.places import also, at, inside_library
from gradproof.checks.ranks.records import Crossing, Crossings, Replication, Returned, Wrapper
from gradproof.trace import optable
from gradproof.trace.records import Backward, Value
from gradproof.trace.training import bits


def find(analysis: Analysis) -> Iterator[Claim]:
    crossings = analysis.trace.window_records[Crossings]
    for backward in analysis.trace.backwards if crossings else ():
        for value in backward.values:
            if value in crossings and crossings[value].at < backward.serial:
                yield from _judge(analysis, backward, value, crossings[value])


def _judge(
    analysis: Analysis, backward: Backward, value: Value, crossing: Crossing
) -> Iterator[Claim]:
    after = _after(backward, value, crossing)
    if not after and value not in backward.roots:  # the loss had taken it before it was summed
        return
    size = len(crossing.ranks)
    if any(math.isclose(each.factor, size, rel_tol=1e-3) for each in after):
        return
    if crossing.returned is not None and not _is_own_slice(crossing.returned):
        return
    if value.scalar and not _is_averaged_after(after, size):
        return  # the gradient is that of the mean loss, as if the call were not there
    for wrapper in analysis.trace.run_records[Replication].wrappers:
        leaves = value.leaves & bits(wrapper.names) & analysis.trained_by(backward)
        if leaves and set(crossing.ranks) <= set(wrapper.ranks):
            yield _claim(value, crossing, wrapper, leaves, backward.step)
            return


def _after(backward: Backward, value: Value, crossing: Crossing) -> list[Value]:
    """The operations between the collective and the loss."""
    consumers = consumers_of(backward)
    reach = [each for each in consumers.pop(value, ()) if each.serial > crossing.at]
    for each in reach:
        reach += consumers.pop(each, ())
    return reach


def _is_own_slice(returned: Returned) -> bool:
    is_same = [f is not None and math.isclose(f, 1, rel_tol=0.01) for f in returned.factors]
    return bool(is_same) and all(is_same) and not returned.has_talked


def _is_averaged_after(after: list[Value], size: int) -> bool:
    """Is a summed number divided by the ranks or by a count, or does more than add to the loss?"""
    linear = optable.SUMS | optable.REDUCTIONS | optable.RESHAPES | {"mul", "neg"}
    return any(each.op not in linear or math.isclose(each.factor * size, 1) for each in after)


def _claim(value: Value, crossing: Crossing, wrapper: Wrapper, leaves: int, step: int) -> Claim:
    size = len(crossing.ranks)
    label = "sums over the ranks, and its backward does not"
    fix = (
        "use torch.distributed.nn.functional.all_reduce, and its result; to log a sum, "
        "all_reduce a .detach().clone()"
    )
    if crossing.returned is not None:
        label = f"the backward of {value.name} hands on this rank's gradient, and sums nothing"
        fix = "all_reduce the incoming gradient first, or use torch.distributed.nn.functional"
    return Claim(
        Damage.PARTIAL,
        at(crossing.site),
        "none of the gradient that the other ranks' losses send",
        label,
        fix,
        leaves=leaves,
        verb="get",
        related=inside_library(crossing.site) + also("the gradients are averaged", wrapper.site),
        details=[f"if every rank computes the same loss, the gradient is 1/{size} of its own"],
        step=step,
        stands_alone=True,
    )
