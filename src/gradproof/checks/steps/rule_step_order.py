"""Gradients are cleared before they are used, never cleared, or never computed.

The rule follows what is in each `.grad`, not the order of calls. It reports an optimizer that finds
no gradient on any step, one that applies the same gradient again (often the wrong optimizer), one
whose gradients pile up from step to step or from another network's loss, accumulation that is
cleared halfway, an optimizer that never steps, and a backward or a step that leaves out the
GradScaler which the other uses.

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

import ast
from collections.abc import Iterable, Iterator

from gradproof.analysis.claims import Claim, Damage, Repair, Traits
from gradproof.analysis.facts import DEAD_FOR, Analysis
from gradproof.analysis.places import also, at
from gradproof.checks.steps.mixtures import leak_in
from gradproof.report import Related
from gradproof.source import dataflow, syntax
from gradproof.source.location import Location
from gradproof.source.sites import Site
from gradproof.trace import optable
from gradproof.trace.records import Backward
from gradproof.trace.training import Leaf, Optimizer, Step, bits, union

TRAITS = Traits(order=100)

_TWICE = 2  # once may be a warm-up or a skipped batch
_FINDS_NOTHING = "the optimizer never finds a gradient"


def find(analysis: Analysis) -> Iterator[Claim]:
    trace = analysis.trace
    for optimizer in analysis.stepped:
        by_site: dict[Site, list[Step]] = {}
        for step in optimizer.steps:
            if step.trainable and not step.skipped:
                by_site.setdefault(step.site, []).append(step)
        if by_site and not any(step.present for step in optimizer.steps):
            yield from _finds_nothing(analysis, optimizer, max(by_site.values(), key=_times))
        elif (cleared := _cleared_since(analysis, optimizer)) is not None:
            yield cleared
        else:
            for steps in by_site.values():
                yield from _judge_line(analysis, optimizer, steps)
    for step in trace.by_hand.values():
        if any(leaf.updated for leaf in trace.each(step.uncleared)):
            yield from _piled([step])
    yield from _lost_in_accumulation(analysis)
    yield from _never_scaled(analysis)
    if trace.whole_script and not trace.crash:
        for optimizer in trace.optimizers:
            if not optimizer.has_stepped:
                yield from _never_steps(analysis, optimizer)


def _times(steps: Iterable[Step]) -> int:
    return sum(step.count for step in steps)


def _error(
    site: Site, leaves: int, message: str, label: str, fix: str, related: list[Related]
) -> Claim:
    return Claim(Damage.SEVERE, at(site), message, label, fix, leaves=leaves, related=related)


def _judge_line(analysis: Analysis, optimizer: Optimizer, steps: list[Step]) -> Iterator[Claim]:
    """`steps` are all that one line took with this optimizer."""
    repeats = [step for step in steps if step.present and not step.fresh | step.uncleared]
    if _times(steps) >= _TWICE and not any(s.present for s in steps) and _neglected(analysis):
        yield _wrong_optimizer(analysis, optimizer, steps[0], "finds no gradient")
    elif optimizer.leaves & bits(analysis.successors.values()):
        return  # it has outlived its parameters, which not-optimized reports
    elif 2 * _times(repeats) >= max(_times(steps), 2 * _TWICE):
        label = "applies the gradient that it applied before"
        yield _wrong_optimizer(analysis, optimizer, repeats[0], label)
    else:
        yield from _piled([step for step in steps if step.uncleared])
        yield from _leaks(analysis, optimizer, steps)
        yield from _never_unscaled(optimizer, [step for step in steps if step.scaled])


def _piled(steps: list[Step]) -> Iterator[Claim]:
    if _times(steps) >= _TWICE and (backward := steps[0].uncleared_at) is not None:
        claim = _error(
            backward,
            union(step.uncleared for step in steps),
            "gradients are not cleared between steps",
            "adds to gradients that have already been applied",
            "clear them before this line: zero_grad() on their optimizer, or p.grad = None",
            also("they are applied again", steps[0].site),
        )
        claim.step, claim.repair = steps[0].number, Repair("zero_grad", steps[0].site)
        yield claim


def _leaks(analysis: Analysis, optimizer: Optimizer, steps: list[Step]) -> Iterator[Claim]:
    """A step also applies what the loss of another optimizer left on its parameters."""
    for mixture in dict.fromkeys(mixture for step in steps for mixture in step.mixtures):
        mixed = [step for step in steps if mixture in step.mixtures]
        leaves = union(step.mixtures[mixture] for step in mixed)
        leak = leak_in(analysis.trace, mixture, optimizer, leaves)
        if leak is None or _times(mixed) < _TWICE:
            continue
        blamed = mixture.second if mixture.first_was_applied else leak
        if not mixture.first_was_applied and leak is mixture.first:
            label = "is run for the input's gradient, and fills the parameters' too"
            fix = "use torch.autograd.grad, or call zero_grad() after the last of these passes"
            related = also("their own loss is", mixture.second.site)
        elif leak is mixture.first:
            label = "adds to gradients of another loss"
            fix = "call zero_grad() just before this line, not only after the step"
            related = also("they come from the backward", leak.site)
        else:
            label = "also reaches parameters whose step is still to come"
            fix = "detach what this loss should not train, or pass backward(inputs=its parameters)"
            related = also("their own loss is", mixture.first.site)
        yield Claim(
            Damage.PARTIAL,
            at(blamed.site),
            "a step applies the gradients of a loss that is not its own",
            label,
            fix,
            leaves=leaves,
            related=related + also("the step is", mixed[0].site),
            step=mixed[0].number,
        )


def _never_unscaled(optimizer: Optimizer, steps: list[Step]) -> Iterator[Claim]:
    steps = [s for s in steps if not (s.site.third_party or s.site.within("grad_scaler.py"))]
    if optimizer.is_builtin and _times(steps) >= _TWICE:
        yield Claim(
            Damage.PARTIAL,
            at(steps[0].site),
            "a step applies gradients that are still multiplied by the loss scale",
            "goes round the GradScaler, and round its check for overflow",
            "call scaler.step(optimizer) in its place, and then scaler.update()",
            leaves=union(step.scaled for step in steps),
            step=steps[0].number,
        )


def _never_scaled(analysis: Analysis) -> Iterator[Claim]:
    for backward in () if analysis.trace.compiled else analysis.trace.backwards:
        if backward.shrunk and backward.count >= _TWICE and not _may_carry_scale(backward):
            yield Claim(
                Damage.PARTIAL,
                at(backward.site),
                "a gradient is divided by a loss scale that it was never multiplied by",
                "next to nothing of this loss gets to the weights",
                "scale it like the others: scaler.scale(loss).backward()",
                leaves=backward.shrunk,
                step=backward.step,
            )


def _may_carry_scale(backward: Backward) -> bool:
    """Does it go on from another gradient, or from a loss that was scaled by hand?"""
    call = syntax.node_at(backward.site.instruction)
    if not isinstance(call, ast.Call) or call.args or not all(r.scalar for r in backward.roots):
        return True
    sources = (each for each in dataflow.flows_from([call]) if isinstance(each, ast.Call))
    operands = (source for value in backward.values for source in value.inputs)
    return any(syntax.called_name(each) in ("scale", "get_scale") for each in sources) or any(
        each.from_gradient or each.op == optable.UNSEEN for each in operands
    )


def _lost_in_accumulation(analysis: Analysis) -> Iterator[Claim]:
    """One line's gradients are applied on some rounds, and regularly thrown away on the rest."""
    for backward in analysis.trace.backwards:
        regular = backward.wasted > _TWICE and 2.5 * backward.wasted >= backward.count
        leaves = backward.used & analysis.expected_to_train
        if regular and leaves and backward.wasted_at is not None:
            yield Claim(
                Damage.PARTIAL,
                at(backward.wasted_at),
                f"{backward.wasted} of {backward.count} backward passes are cleared unused",
                "clears gradients that no step has applied",
                "when accumulating, call zero_grad() only after step()",
                leaves=leaves,
                related=also("they come from the backward", backward.site),
                step=backward.step,
            )


def _finds_nothing(analysis: Analysis, optimizer: Optimizer, steps: list[Step]) -> Iterator[Claim]:
    trace, site = analysis.trace, steps[0].site
    leaves = optimizer.trained & analysis.expected_to_train
    thrown_away = list(trace.each(leaves & analysis.has_gradient))
    if not leaves or any(leaf.updated for leaf in thrown_away if not leaf.discarded):
        return
    if not trace.backward_calls:
        if (switch := steps[0].switched_off) and not trace.last_forward:
            label = "turns gradients off, and they stay off"
            fix = "use `with torch.no_grad():`, which turns them on again however it is left"
            yield _error(switch, leaves, _FINDS_NOTHING, label, fix, also("the step is", site))
        elif trace.last_forward and not trace.failed_backward:
            fix = "call loss.backward(), with its parentheses, before the step"
            claim = _error(site, leaves, _FINDS_NOTHING, "no backward has run", fix, [])
            claim.repair = Repair("call backward", site)
            yield claim
    elif any(clip.limit == 0 and clip.leaves & leaves for clip in trace.clips.values()):
        return  # misplaced-clip reports what has zeroed them
    elif assigned := next(filter(None, (f.assigned_at for f in trace.each(leaves))), None):
        label = "assigns a gradient that is zero on every step"
        yield _error(assigned, leaves, _FINDS_NOTHING, label, "", also("the step is", site))
    elif thrown_away:
        yield _cleared_too_soon(analysis, thrown_away, steps, leaves)
    elif all(leaf.differentiated for leaf in trace.each(leaves)):
        fix = "call backward(), or assign what autograd.grad returns to each .grad"
        yield _error(site, leaves, _FINDS_NOTHING, "autograd.grad fills no .grad", fix, [])
    elif _neglected(analysis):
        yield _wrong_optimizer(analysis, optimizer, steps[0], "finds no gradient")
    elif (last := analysis.last_result(leaves)) is not None and leaves & analysis.starved:
        fix = "call backward() on this optimizer's loss before the step"
        label = "no backward reaches its parameters"
        yield _error(
            site, leaves, _FINDS_NOTHING, label, fix, also("their last result is", last.site)
        )


def _cleared_since(analysis: Analysis, optimizer: Optimizer) -> Claim | None:
    """It used to find gradients. They still come, and are now cleared before every step."""
    latest, others = optimizer.latest, [step for step in optimizer.steps if step.present]
    if latest.present or latest.count < DEAD_FOR or any(s.last > latest.number for s in others):
        return None
    leaves = analysis.trace.each(latest.trainable)
    lost = [
        f for f in leaves if f.discarded >= latest.count - 1 and f.gradients.last >= latest.last
    ]
    if not lost:
        return None
    claim = _cleared_too_soon(analysis, lost, [latest], bits(lost))
    claim.message, claim.step = "the optimizer no longer finds a gradient", latest.number
    return claim


def _cleared_too_soon(
    analysis: Analysis, thrown_away: list[Leaf], steps: list[Step], leaves: int
) -> Claim:
    cleared = next((leaf.cleared_at for leaf in thrown_away if leaf.cleared_at), None)
    site, fix = steps[0].site, "use the order zero_grad(), backward(), step()"
    if cleared is None or all(step.early for step in steps):
        related = also("the gradient is cleared unused", cleared)
        claim = _error(site, leaves, _FINDS_NOTHING, "comes before backward", fix, related)
        passes = {b.site for b in analysis.trace.backwards if b.reached & leaves}
        claim.repair = Repair("move after", site, *passes) if len(passes) == 1 else None
        return claim
    label, related = "clears the gradients before the step", also("the step is", site)
    claim = _error(cleared, leaves, _FINDS_NOTHING, label, fix, related)
    claim.repair = Repair("move after", cleared, site)
    return claim


def _neglected(analysis: Analysis) -> list[Optimizer]:
    """Optimizers that never step although their parameters get gradients."""
    idle = analysis.has_gradient & ~analysis.expected_to_train
    return [o for o in analysis.trace.optimizers if not o.steps and o.leaves & idle]


def _wrong_optimizer(analysis: Analysis, optimizer: Optimizer, step: Step, label: str) -> Claim:
    if others := _neglected(analysis):
        related = also("the optimizer that never steps was made", others[0].made)
        fix = "step the optimizer that owns the parameters of the last backward"
        claim = _error(
            step.site, others[0].leaves, "the wrong optimizer steps", label, fix, related
        )
    else:
        fix = "run a new backward before this step, or remove it"
        claim = _error(step.site, optimizer.trained, "a step has no new gradient", label, fix, [])
    claim.step = step.number
    return claim


def _never_steps(analysis: Analysis, optimizer: Optimizer) -> Iterator[Claim]:
    trace = analysis.trace
    shared = optimizer.leaves & analysis.expected_to_train if analysis.stepped else 0
    leaves = [leaf for leaf in trace.each(optimizer.leaves & ~shared) if leaf.reached]
    passes = [backward for backward in trace.backwards if backward.reached & bits(leaves)]
    own_loss = [backward for backward in passes if not backward.applied]
    if not (own_loss if shared else passes) or any(leaf.updated for leaf in leaves):
        return
    # If watching ended early it may be waiting for its turn, unless a loss of its own is wasted.
    wasted = any(b.count >= _TWICE and not b.used for b in own_loss)
    wasted &= any(leaf.discarded >= _TWICE for leaf in leaves)
    if trace.backward_calls >= _TWICE and (
        wasted or analysis.is_settled and (own_loss or not trace.cut_short)
    ):
        claim = _error(
            (own_loss or passes)[-1].site,
            bits(leaves),
            "an optimizer never steps",
            "these gradients are never applied",
            "call the optimizer's step(), with its parentheses, after this line",
            also("the optimizer was made", optimizer.made),
        )
        if trace.cut_short and not wasted:
            claim.excuse = "its turn may come later than gradproof waits"
        if unreached := _unreached_step(optimizer, (own_loss or passes)[-1].site):
            claim.related = also("the gradients come from the backward", claim.location)
            claim.location, claim.label = unreached, "is never reached"
            claim.fix = "look at the condition around it"
        yield claim


def _unreached_step(optimizer: Optimizer, backward: Site) -> Location | None:
    """The call of its `step` in the function that runs the backward."""
    made = optimizer.made and syntax.statement_of(syntax.node_at(optimizer.made.instruction))
    call = syntax.node_at(backward.instruction)
    if not isinstance(made, ast.Assign) or call is None:
        return None
    wanted = f"{ast.unparse(made.targets[0])}.step"
    for node in syntax.nodes_in(syntax.scope_of(call)):
        if isinstance(node, ast.Call) and ast.unparse(node.func) == wanted:
            return at(syntax.locate(node, backward.instruction.file))
    return None
