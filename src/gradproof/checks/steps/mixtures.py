"""Two losses' gradients lay in one `.grad`: were both meant for it?

They are when a network has several objectives. They are not when two networks play against each
other, or when one merely judges the other. Two that each take the other's output are partners.
"""

from __future__ import annotations

from gradproof.trace.records import Backward, Trace, Value
from gradproof.trace.training import Mixture, Optimizer


def leak_in(trace: Trace, mixture: Mixture, optimizer: Optimizer, leaves: int) -> Backward | None:
    """The pass that belongs to another optimizer, and should not have reached `leaves`."""
    first, second, others = mixture.first, mixture.second, ~optimizer.leaves
    is_for_input = any(f.grad_read and not f.is_parameter for f in trace.each(first.used & others))
    if is_for_input and first.count >= 2 * second.count:  # the rounds of an adversarial attack
        return first
    if mixture.first_was_applied:
        theirs = first.used & others
        is_cycle = _feeds(first, theirs, leaves) and _feeds(second, leaves, theirs)
        are_opponents = second.reached & theirs and not second.used & others and not is_cycle
        if are_opponents or _only_judges(first, leaves):
            return first
    # Clearing another optimizer's gradients just before a pass shows whose loss it is.
    if claimed := mixture.cleared_between & second.used & others:
        if first.reached & claimed or _only_judges(second, leaves):
            return second
    return None


def _only_judges(backward: Backward, leaves: int) -> bool:
    """Are the leaves used only to score what another network, which this pass trains, has made?"""
    users = _users(backward, leaves)
    return bool(users) and all(value.leaves & backward.used & ~leaves for value in users)


def _feeds(backward: Backward, first: int, second: int) -> bool:
    """Does what the first leaves compute go into a layer of the second?"""
    return any(value.leaves & first for value in _users(backward, second))


def _users(backward: Backward, leaves: int) -> list[Value]:
    return [v for v in backward.values if any(s.leaf and s.leaves & leaves for s in v.inputs)]
