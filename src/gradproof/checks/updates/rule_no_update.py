"""The optimizer steps, and the weights stay where they are.

The rule compares the weights before and after, and names the cause: a learning rate that stays at
0, updates too small for bfloat16 or float16 weights, a GradScaler that skips every step, nothing
that requires a gradient, gradients that underflow in float16, parameters that are replaced between
backward and the step, or an autocast region around the whole loop, whose cached casts hide every
update from the forward pass.

Bad:

```python
import torch

model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=1 // 10)
for _ in range(5):
    optimizer.zero_grad()
    model(torch.randn(8, 4)).square().mean().backward()
    optimizer.step()  # <- here
```

Fixed:

```python
import torch

model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=1 / 10)
for _ in range(5):
    optimizer.zero_grad()
    model(torch.randn(8, 4)).square().mean().backward()
    optimizer.step()
```

Deliberate: a warm-up from 0, a schedule that ends at 0, one group at rate 0, and the few steps that
a scaler skips. A gradient that has vanished, and parameters that are frozen in mid-run, give the
verdict `check`. It is a note if parameters move although they were "frozen" by
`module.requires_grad = False` or by zeroing rows of their gradient under weight decay.
"""

from __future__ import annotations

from collections.abc import Iterator

from gradproof.analysis.claims import EVERYTHING, Claim, Damage, Traits, count
from gradproof.analysis.facts import PATIENCE, Analysis
from gradproof.analysis.places import also, at
from gradproof.checks.learning.records import Histories
from gradproof.source.sites import Site
from gradproof.trace.training import Leaf, Optimizer, bits, union

TRAITS = Traits(order=130, not_training=True, needs_operations=False, grows_with_steps=True)

_HOPELESS_SKIPS = 40  # halvings of the loss scale
_LEAST_MOVED = 0.1  # of the elements of a 16-bit weight
_NOISE = 0.01  # a gradient this much smaller than the largest may be one that cancels


def find(analysis: Analysis) -> Iterator[Claim]:
    yield from _nothing_trainable(analysis)
    for optimizer in analysis.stepped:
        if optimizer.skips_in_a_row:
            yield from _skipped(analysis, optimizer)
        elif optimizer.zero_rate_since:
            yield from _zero_rate(analysis, optimizer)
        elif optimizer.count >= PATIENCE:
            yield from _unmoved(analysis, optimizer)
        yield from _replaced(optimizer)
    yield from _without_gradient(analysis)
    yield from _freezing(analysis)


def _at_step(
    optimizer: Optimizer, damage: Damage, leaves: int, message: str, label: str, fix: str
) -> Claim:
    claim = Claim(damage, at(optimizer.latest.site), message, label, fix, leaves=leaves)
    claim.related = also("the optimizer was made", optimizer.made)
    return claim


def _nothing_trainable(analysis: Analysis) -> Iterator[Claim]:
    trace = analysis.trace
    optimizers = analysis.stepped or [each for each in trace.optimizers if each.is_alive]
    leaves = union(optimizer.leaves for optimizer in optimizers)
    held = list(trace.each(leaves))
    has_failed = analysis.failed_backward and not any(leaf.trainable for leaf in held)
    is_idle = analysis.stepped and all(
        not each.latest.trainable and each.latest.count > 1 for each in analysis.stepped
    )
    if held and (has_failed or is_idle):
        yield _all_frozen(analysis, optimizers, leaves, held)


def _all_frozen(
    analysis: Analysis, optimizers: list[Optimizer], leaves: int, held: list[Leaf]
) -> Claim:
    frozen = max(filter(None, (leaf.frozen for leaf in held)), key=lambda m: m.step, default=None)
    site = (frozen and frozen.site) or optimizers[0].made
    site = site or (optimizers[0].steps or analysis.trace.failed_backward)[0].site
    return Claim(
        Damage.SEVERE,
        at(site),
        "nothing that the optimizer holds requires a gradient",
        "freezes them" if frozen else "all of its parameters are frozen",
        "call requires_grad_(True) on what should train",
        leaves=leaves,
        related=also("the optimizer was made", optimizers[0].made if frozen else None),
        step=frozen.step if frozen else 0,
        explains=EVERYTHING,
    )


def _skipped(analysis: Analysis, optimizer: Optimizer) -> Iterator[Claim]:
    skips = optimizer.skips_in_a_row
    never_stepped = skips == optimizer.calls >= 3 * PATIENCE and not analysis.trace.cut_short
    if never_stepped or skips >= _HOPELESS_SKIPS:
        claim = _at_step(
            optimizer,
            Damage.SEVERE,
            optimizer.trained,
            f"the GradScaler has skipped {count(skips, 'step')} in a row",
            "finds an overflow every time",
            "call scaler.update() after each step; if you do, a value overflows float16 at any "
            "scale, so start from a lower one, or use bfloat16",
        )
        claim.step = max(1, optimizer.latest.last - skips + 1)
        yield claim


def _zero_rate(analysis: Analysis, optimizer: Optimizer) -> Iterator[Claim]:
    since, last = optimizer.zero_rate_since, optimizer.latest.last
    has_trained = any(leaf.has_moved for leaf in analysis.trace.each(optimizer.leaves))
    if last - since + 1 < (max(10, since // 4) if has_trained else PATIENCE):
        return
    others_go_on = any(not each.zero_rate_since for each in analysis.stepped)
    may_be_meant = others_go_on if has_trained else not analysis.is_settled
    claim = _at_step(
        optimizer,
        Damage.PARTIAL if has_trained or others_go_on else Damage.SEVERE,
        optimizer.trained,
        f"the learning rate has been 0 for {count(last - since + 1, 'step')}",
        "moves nothing",
        "the schedule has ended early: step it once for each optimizer step, and give it that total"
        if has_trained
        else "give it a rate above 0; if a schedule starts at 0, call its step() after this line",
    )
    claim.step, claim.explains = since, optimizer.trained
    histories = analysis.trace.run_records[Histories]
    schedule = next((each.schedule for each in histories if each.optimizer is optimizer), None)
    if schedule is not None:
        claim.related = also("it is stepped", schedule.stepped) + also(
            "nothing moves", claim.location
        )
        claim.location, claim.label = at(schedule.made), "sets that rate"
    if may_be_meant:
        claim.excuse = "the other optimizers go on" if has_trained else "a warm-up may follow"
    yield claim


def _unmoved(analysis: Analysis, optimizer: Optimizer) -> Iterator[Claim]:
    """The leaves that were given a gradient at a rate above 0, and did not move."""
    given = union(step.present & ~step.zero_rate for step in optimizer.steps)
    fed = [leaf for leaf in analysis.trace.each(given) if any(leaf.norms) and not leaf.unreadable]
    largest = max(map(_size, fed), default=0.0)
    rounded = [leaf for leaf in fed if _rounds_away(leaf) and _size(leaf) > _NOISE * largest]
    still = [leaf for leaf in fed if not leaf.updated]
    is_warming_up = optimizer.rates[1] > optimizer.rates[0]
    if rounded and optimizer.is_builtin:
        claim = _at_step(
            optimizer,
            Damage.PARTIAL,
            bits(rounded),
            f"updates round away in {rounded[0].dtype}",
            "leaves nearly every element of these weights as it was",
            "keep the weights in float32, and compute under torch.autocast",
        )
        claim.excuse = "the rate is still rising" * is_warming_up
        if cast := rounded[0].cast_at:
            claim.related = also("they are stepped", claim.location)
            claim.location, claim.label = at(cast), f"puts the weights into {rounded[0].dtype}"
        yield claim
    elif fed and still == fed:
        yield _stood_still(analysis, optimizer, still, is_warming_up)
    elif vanished := [leaf for leaf in still if len(leaf.shape) > 1 and not leaf.has_moved]:
        yield _vanished(optimizer, vanished, largest)


def _stood_still(
    analysis: Analysis, optimizer: Optimizer, still: list[Leaf], is_warming_up: bool
) -> Claim:
    has_converged = any(leaf.has_moved for leaf in still)
    is_sure = analysis.is_settled or (optimizer.is_builtin and not is_warming_up)
    claim = _at_step(
        optimizer,
        Damage.SEVERE,
        bits(still),
        f"{count(optimizer.count, 'step')} moved no weight",
        f"is given gradients, and a rate of {optimizer.rates[1]:g}",
        "raise the rate, or the scale of the loss"
        if optimizer.is_builtin
        else "let step() change the parameters in place: p.sub_(update) under torch.no_grad()",
    )
    if has_converged or not is_sure:
        claim.excuse = "they may have converged" if has_converged else "a warm-up may follow"
    return claim


def _vanished(optimizer: Optimizer, vanished: list[Leaf], largest: float) -> Claim:
    return Claim(
        Damage.PARTIAL,
        at(vanished[0].made or optimizer.latest.site),
        "a gradient too small to change any weight",
        "the gradient has vanished by the time that it gets here",
        "add skip connections or normalisation, or use activations that don't saturate",
        leaves=bits(vanished),
        verb="get",
        excuse="a layer behind one that starts near zero may catch up",
        details=[f"its norm is {_size(vanished[0]):.1e}, and the largest is {largest:.1e}"],
    )


def _size(leaf: Leaf) -> float:
    return max(norm or 0.0 for norm in leaf.norms)


def _rounds_away(leaf: Leaf) -> bool:
    return leaf.share_moved is not None and leaf.share_moved < _LEAST_MOVED


def _replaced(optimizer: Optimizer) -> Iterator[Claim]:
    for step in optimizer.steps:
        if leaves := step.replaced & step.trainable & ~step.present:
            claim = _at_step(
                optimizer,
                Damage.PARTIAL,
                leaves,
                "replaced between backward and the step",
                "finds no gradient on the new tensors, and the old ones' is lost",
                "replace parameters after this line",
            )
            claim.verb, claim.step = "are", step.number
            yield claim


def _without_gradient(analysis: Analysis) -> Iterator[Claim]:
    """A frozen Parameter in an optimizer is usual. A plain tensor is there only to be trained."""
    for optimizer in analysis.stepped:
        leaves = bits(
            leaf
            for leaf in analysis.trace.each(optimizer.leaves)
            if not (leaf.is_parameter or leaf.trainable or leaf.frozen or leaf.gradients.last)
        )
        if leaves and optimizer.made and optimizer.count >= PATIENCE and optimizer.is_builtin:
            label = "is given a tensor that does not require a gradient"
            fix = "call requires_grad_() on it last, after any .data, .detach() or cast"
            claim = Claim(Damage.PARTIAL, at(optimizer.made), "never updated", label, fix)
            claim.leaves, claim.verb = leaves, "are"
            yield claim


def _freezing(analysis: Analysis) -> Iterator[Claim]:
    """What is frozen and moves, and what is frozen in mid-run."""
    groups: dict[tuple[Site, int, tuple[str, str, str]], int] = {}
    for leaf in analysis.trace.leaves:
        for key in _freezes(analysis, leaf):
            groups[key] = groups.get(key, 0) | leaf.bit
    for (site, step, words), leaves in groups.items():
        yield Claim(Damage.NONE, at(site), *words, leaves=leaves, verb="are", step=step)


def _freezes(analysis: Analysis, leaf: Leaf) -> Iterator[tuple[Site, int, tuple[str, str, str]]]:
    if leaf.flagged_frozen and leaf.trainable and leaf.has_moved:
        yield leaf.flagged_frozen, 0, _FLAGGED
    if leaf.masked_at and leaf.updated:
        yield leaf.masked_at, 0, _MASKED
    if leaf.frozen and leaf.has_moved and leaf.optimizers and analysis.stays_frozen(leaf):
        yield leaf.frozen.site, leaf.frozen.step, _FROZEN


_FLAGGED = (
    "updated although their module was frozen",
    "sets an attribute that means nothing to a module",
    "call module.requires_grad_(False)",
)
_MASKED = (
    "decayed where their gradient is zeroed",
    "weight decay moves those elements all the same",
    "give them a group with weight_decay=0, or put the old values back after each step",
)
_FROZEN = (
    "frozen in mid-run",
    "they trained until this line ran",
    "call requires_grad_(True) afterwards, or use no_grad()",
)
