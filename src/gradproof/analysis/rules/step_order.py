"""Gradients are cleared before they are used, never cleared, or never computed.

The rule follows what is in each `.grad`, not the order of calls. It reports an optimizer that finds
no gradient on any step, one that applies the same gradient again (often the wrong optimizer), one
whose gradients pile up from step to step or from another network's loss, accumulation that is
cleared halfway, and an optimizer that never steps.

Bad:

```python
import torch

model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(3):
    model(torch.randn(8, 4)).square().mean().backward()
    optimizer.zero_grad()  # <- here
    optimizer.step()
```

Fixed:

```python
import torch

model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(3):
    optimizer.zero_grad()
    model(torch.randn(8, 4)).square().mean().backward()
    optimizer.step()
```

Deliberate: accumulation, several optimizers, stray gradients that are cleared in time,
SAM, adversarial attacks and closures. Under `watch()`, code that never steps is not blamed for it.
"""

from __future__ import annotations

from collections.abc import Iterator

from gradproof.analysis.evidence.analysis import Analysis, also, at
from gradproof.report import Finding, Related
from gradproof.source.sites import Site
from gradproof.trace.records import Optimizer, Step, bits

_TWICE = 2  # once may be a warm-up or a skipped batch


def find(analysis: Analysis) -> Iterator[Finding]:
    for optimizer in analysis.stepped:
        for step in optimizer.steps.values():
            yield from _judge_step(analysis, optimizer, step)
    for step in analysis.trace.by_hand.values():
        if any(
            leaf.updated
            for leaf in analysis.trace.each(step.uncleared_leaves & ~analysis.explained)
        ):
            yield from _piled(analysis, step)
    yield from _lost_in_accumulation(analysis)
    if analysis.trace.whole_script and not analysis.trace.crash:
        for optimizer in analysis.trace.optimizers:
            if not optimizer.steps:
                yield from _never_steps(analysis, optimizer)


def _finding(
    analysis: Analysis,
    site: Site,
    leaves: int,
    message: str,
    label: str,
    fix: str,
    related: list[Related],
) -> Finding:
    names = analysis.explain(leaves & ~analysis.explained)
    return Finding("step-order", "error", message, fix, at(site), names, related, label)


def _judge_step(analysis: Analysis, optimizer: Optimizer, step: Step) -> Iterator[Finding]:
    if not optimizer.trained & ~analysis.explained:
        return
    if all(each.empty == each.count for each in optimizer.steps.values()):
        if step is max(optimizer.steps.values(), key=lambda each: each.count):
            yield from _finds_nothing(analysis, optimizer, step)
    elif step.empty == step.count >= _TWICE and _neglected(analysis):
        yield _wrong_optimizer(analysis, optimizer, step, "finds no gradient")
    elif optimizer.leaves & bits(analysis.successors.values()):
        return  # it has outlived its parameters, which not-optimized reports
    elif step.repeated >= _TWICE and 2 * step.repeated >= step.count:
        yield _wrong_optimizer(
            analysis, optimizer, step, "applies the gradient that it applied before"
        )
    else:
        yield from _piled(analysis, step)
        yield from _polluted(analysis, step)


def _piled(analysis: Analysis, step: Step) -> Iterator[Finding]:
    if step.uncleared >= _TWICE and step.uncleared_at is not None:
        yield _finding(
            analysis,
            step.uncleared_at,
            step.uncleared_leaves,
            "gradients are not cleared between steps",
            "adds to gradients that have already been applied",
            "clear them before this line: zero_grad() on their optimizer, or p.grad = None",
            also("they are applied again", step.site),
        )


def _polluted(analysis: Analysis, step: Step) -> Iterator[Finding]:
    """A critic's step also applies what its actor's loss left on it."""
    for backward, (count, leaves) in step.from_other_loss.items():
        users = [v for v in backward.values if any(s.leaf and s.leaves & leaves for s in v.inputs)]
        judges = all(value.leaves & backward.used & ~leaves for value in users)
        if (
            count >= _TWICE
            and users
            and judges
            and step.uncleared_at
            and leaves & ~analysis.explained
        ):
            yield Finding(
                "step-order",
                "warning",
                "a step applies gradients that another optimizer's loss left behind",
                "call zero_grad() just before this line, not only after the step",
                at(step.uncleared_at),
                analysis.names(leaves),
                also("they come from the backward", backward.site),
                "adds to gradients of another loss",
            )


def _lost_in_accumulation(analysis: Analysis) -> Iterator[Finding]:
    """One line's gradients are applied on some rounds, and regularly thrown away on the rest."""
    for backward in analysis.trace.backwards:
        regular = backward.wasted > _TWICE and 2.5 * backward.wasted >= backward.count
        leaves = backward.used & analysis.expected_to_train & ~analysis.explained
        if regular and leaves and backward.wasted_at is not None:
            yield Finding(
                "step-order",
                "warning",
                f"{backward.wasted} of {backward.count} backward passes are cleared unused",
                "when accumulating, call zero_grad() only after step()",
                at(backward.wasted_at),
                analysis.names(leaves),
                also("they come from the backward", backward.site),
                "clears gradients that no step has applied",
            )


def _finds_nothing(analysis: Analysis, optimizer: Optimizer, step: Step) -> Iterator[Finding]:
    trace, leaves = analysis.trace, optimizer.trained
    thrown_away = [leaf for leaf in trace.each(leaves) if leaf.discarded or leaf.reached]
    if any(leaf.updated for leaf in thrown_away if not leaf.discarded):
        return
    message = "the optimizer never finds a gradient"
    if not trace.backward_calls:
        if trace.last_forward and not trace.failed_backward:
            fix = "call loss.backward(), with its parentheses, before the step"
            yield _finding(analysis, step.site, leaves, message, "no backward has run", fix, [])
    elif thrown_away:
        cleared = next((leaf.cleared_at for leaf in thrown_away if leaf.cleared_at), None)
        fix = "use the order zero_grad(), backward(), step()"
        if cleared is None or step.early == step.count:
            related = also("the gradient is cleared unused", cleared)
            yield _finding(
                analysis, step.site, leaves, message, "comes before backward", fix, related
            )
        else:
            label, related = "clears the gradients before the step", also("the step is", step.site)
            yield _finding(analysis, cleared, leaves, message, label, fix, related)
    elif all(leaf.differentiated for leaf in trace.each(leaves)):
        fix = "call backward(), or assign what autograd.grad returns to each .grad"
        yield _finding(
            analysis, step.site, leaves, message, "autograd.grad fills no .grad", fix, []
        )
    elif _neglected(analysis):
        yield _wrong_optimizer(analysis, optimizer, step, "finds no gradient")
    elif (loss := _forgotten_loss(analysis, leaves)) is not None:
        fix = "call backward() on this optimizer's loss before the step"
        label, related = "no backward reaches its parameters", also("their last result is", loss)
        yield _finding(analysis, step.site, leaves, message, label, fix, related)


def _forgotten_loss(analysis: Analysis, leaves: int) -> Site | None:
    """Where the optimizer's parameters last computed something, if they ever did."""
    results = [last for mask, last in analysis.trace.last_values.items() if mask & leaves]
    return max(results, key=lambda last: last[0])[1] if results else None


def _neglected(analysis: Analysis) -> list[Optimizer]:
    """Optimizers that never step although their parameters get gradients."""
    idle = analysis.has_gradient & ~analysis.expected_to_train
    return [o for o in analysis.trace.optimizers if not o.steps and o.leaves & idle]


def _wrong_optimizer(analysis: Analysis, optimizer: Optimizer, step: Step, label: str) -> Finding:
    others = _neglected(analysis)
    if not others:
        fix = "run a new backward before this step, or remove it"
        return _finding(
            analysis, step.site, optimizer.trained, "a step has no new gradient", label, fix, []
        )
    related = also("the optimizer that never steps was made", others[0].made)
    fix = "step the optimizer that owns the parameters of the last backward"
    return _finding(
        analysis, step.site, others[0].leaves, "the wrong optimizer steps", label, fix, related
    )


def _never_steps(analysis: Analysis, optimizer: Optimizer) -> Iterator[Finding]:
    trace = analysis.trace
    leaves = [leaf for leaf in trace.each(optimizer.leaves & ~analysis.explained) if leaf.reached]
    if not leaves or any(
        leaf.updated or leaf.bit & analysis.expected_to_train and analysis.stepped
        for leaf in leaves
    ):
        return
    if any(root.site.within("grad_scaler.py") for b in trace.backwards for root in b.roots):
        if any(found.leaves & optimizer.leaves for found in trace.non_finite.values()):
            return  # the scaler skipped its steps
    # If watching ended early it may be waiting for its turn, unless a loss of its own is wasted.
    own_loss = [b for b in trace.backwards if b.reached & optimizer.leaves and not b.used]
    wasted = any(b.count >= _TWICE for b in own_loss) and any(f.discarded >= _TWICE for f in leaves)
    if trace.backward_calls < _TWICE or (trace.cut_short and not wasted):
        return
    backward = (own_loss or [b for b in trace.backwards if b.reached & optimizer.leaves])[-1]
    yield _finding(
        analysis,
        backward.site,
        bits(leaves),
        "an optimizer never steps",
        "these gradients are never applied",
        "call the optimizer's step(), with its parentheses, after this line",
        also("the optimizer was made", optimizer.made),
    )
