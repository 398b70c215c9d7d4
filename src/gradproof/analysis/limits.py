"""What a verdict does not cover, and whether watching a little longer would help."""

from __future__ import annotations

import os

from gradproof.analysis.claims import count
from gradproof.analysis.facts import PATIENCE, Analysis
from gradproof.trace.records import Trace
from gradproof.trace.training import Optimizer, bits, union

_MOST_WASTED = 200  # backward passes; a warm-up for timing has fewer


def awaited(trace: Trace, late: set[Optimizer]) -> str:
    """What is worth waiting for, if anything. `late` are the optimizers waited for so far."""
    late.update(yet_to_step(trace))
    late -= set(forgotten(trace))
    # An inner loop may have used up the steps before the outer one has had a few.
    slow = [each for each in trace.optimizers if each.is_alive and each.calls and not each.replaces]
    for optimizer in (*late, *slow[:8] * (len(slow) > 1 and trace.steps > PATIENCE)):
        if optimizer in yet_to_step(trace) or 0 < optimizer.count < PATIENCE:
            return f"{_called(optimizer)} to step"
    return trace.awaited or unsettled(trace)


def unsettled(trace: Trace) -> str:
    """What the steps so far have not shown, if they may all have been a warm-up."""
    stepped = [optimizer for optimizer in trace.optimizers if optimizer.steps]
    if not stepped:
        return "training to begin" if _has_yet_to_train(trace) else ""
    for optimizer in stepped:
        fed = list(trace.each(union(step.present for step in optimizer.steps)))
        if fed and not any(leaf.updated for leaf in fed):
            return f"{_called(optimizer)} to move a weight"
    fed = [leaf for leaf in trace.leaves if leaf.optimizers and leaf.reached]
    return "a gradient other than zero" if fed and not any(f.nonzero_at for f in fed) else ""


def yet_to_step(trace: Trace) -> list[Optimizer]:
    """The optimizers that hold something which nothing else has trained."""
    waiting = [each for each in trace.optimizers if each.is_alive and not each.has_stepped]
    stepped = [each for each in trace.optimizers if each.has_stepped]
    in_hooks = {each.made for each in stepped if each.in_backward}
    untrained = ~union(each.leaves for each in stepped) & bits(
        leaf for leaf in (trace.leaves if waiting else ()) if not leaf.has_moved
    )
    return [each for each in waiting if each.leaves & untrained and each.made not in in_hooks]


def forgotten(trace: Trace) -> list[Optimizer]:
    """Those that have yet to step, while the gradients of their own loss are cleared unused."""
    passes = [each for each in trace.backwards if each.wasted >= _MOST_WASTED and not each.used]
    wasted = union(each.reached for each in passes)
    return [each for each in (yet_to_step(trace) if wasted else ()) if each.leaves & wasted]


def _has_yet_to_train(trace: Trace) -> bool:
    """An update by hand shows in the weights, or, if it makes new tensors, in the code."""
    return bool(trace.leaves) and not any(f.has_moved or f.lost_update for f in trace.leaves)


def left_out(analysis: Analysis, accounted_for: int) -> list[str]:
    trace = analysis.trace
    reach = "; a larger --steps would reach it" if trace.cut_short and trace.whole_script else ""
    return [
        f"{_called(optimizer)} did not step while it was watched{reach}"
        for optimizer in ([] if trace.crash else yet_to_step(trace))
        if optimizer.leaves & ~accounted_for
    ]


def unmeasured(analysis: Analysis) -> list[str]:
    names = analysis.names(bits(leaf for leaf in analysis.shown if leaf.unreadable))
    more = f" and {len(names) - 1:,} more" if names[1:] else ""
    return (
        [f"the values in the gradient of {names[0]}{more}: their type can't be read"]
        if names
        else []
    )


def why_incomplete(analysis: Analysis) -> str | None:
    trace = analysis.trace
    if trace.gave_up:
        return f"watching had to end: {trace.gave_up}"
    could_train = any(leaf.is_parameter and leaf.trainable for leaf in trace.leaves)
    if trace.whole_script and trace.cut_short and not (analysis.stepped or trace.crash):
        if could_train and _has_yet_to_train(trace):
            passes = count(trace.backward_calls, "backward call")
            return f"no weight was updated in {passes}; a larger --steps would watch for longer"
    return None


def _called(optimizer: Optimizer) -> str:
    if optimizer.made is None:
        return optimizer.kind
    where = optimizer.made.location
    return f"{optimizer.kind} ({os.path.basename(where.file)}:{where.line})"
