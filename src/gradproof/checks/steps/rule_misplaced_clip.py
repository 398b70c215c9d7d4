"""Gradient clipping does not do what it is there for.

The rule follows each gradient that is clipped, by PyTorch or by hand, to see whether a step then
applies it. It reports clipping before backward or after the step, on no parameters (a generator
that the optimizer has used up), on another model's, and on gradients that a GradScaler has not
unscaled yet, which shrinks every update by the loss scale. It also reports a limit of 0 or less,
and a clipped copy of a gradient that is thrown away.

Bad:

```python
import torch

model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(3):
    optimizer.zero_grad()
    model(torch.randn(8, 4)).square().mean().backward()
    optimizer.step()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)  # <- here
```

Fixed:

```python
import torch

model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(3):
    optimizer.zero_grad()
    model(torch.randn(8, 4)).square().mean().backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
```

Deliberate: a call that only measures the norm, with a limit of `inf`, is not reported; one after
the step whose result is kept is a note, and so is a spare one when others clip all that trains.
"""

from __future__ import annotations

from collections.abc import Iterator

from gradproof.analysis.claims import Claim, Damage, Repair, Traits
from gradproof.analysis.facts import Analysis
from gradproof.analysis.places import at, inside_library
from gradproof.source import readers
from gradproof.source.sites import Site
from gradproof.trace.training import Clip, union

TRAITS = Traits(order=150)

_TWICE = 2  # once may be a batch without gradients
_NO_LIMIT = 1e6
_USELESS = "gradient clipping has no effect"


def find(analysis: Analysis) -> Iterator[Claim]:
    clips = [clip for clip in analysis.trace.clips.values() if (clip.limit or 0) < _NO_LIMIT]
    # What a framework does to its flat copies is out of the ledger's sight.
    clips = [clip for clip in clips if not (clip.site.library and clip.leaves & analysis.masters)]
    trained = analysis.expected_to_train & analysis.has_gradient
    is_all_clipped = trained and not trained & ~union(c.leaves for c in clips if c.applied > 1)
    for clip in clips:
        if claim := _judge(analysis, clip):
            if is_all_clipped and claim.message == _USELESS:
                claim.damage = Damage.NONE
            claim.leaves, claim.step = clip.leaves & analysis.has_gradient, clip.step
            claim.related = inside_library(clip.site) if clip.site.third_party else []
            yield claim
    for site, leaves in analysis.trace.clipped_copies.items():
        if not (site.library or readers.is_read(site)):
            label = "makes a clipped copy, which nothing reads"
            fix = "clip in place, as with grad.clamp_(), or call nn.utils.clip_grad_value_"
            yield Claim(Damage.PARTIAL, at(site), _USELESS, label, fix, leaves=leaves)


def _judge(analysis: Analysis, clip: Clip) -> Claim | None:
    where, step = at(clip.site), _step_for(analysis, clip)
    if clip.still_scaled >= _TWICE and clip.applied:
        message = "gradients are clipped before they are unscaled"
        label = "compares its limit with a gradient that is multiplied by the loss scale"
        fix = "call scaler.unscale_(optimizer) before this line"
        return Claim(
            Damage.SEVERE, where, message, label, fix, repair=Repair("unscale", clip.site, step)
        )
    if clip.limit is not None and clip.limit <= 0 and clip.leaves & analysis.has_gradient:
        message = f"gradients are clipped to a norm of {clip.limit:g}"
        label = "reverses every gradient's sign" if clip.limit else "makes every gradient zero"
        return Claim(Damage.SEVERE, where, message, label, "to turn clipping off, skip the call")
    if clip.given_nothing >= _TWICE and clip.applied <= 1:
        fix = "pass a list, or call parameters() again: a generator can be used only once"
        label = "is given no parameters" + " after its first call" * clip.applied
        return Claim(Damage.PARTIAL, where, _USELESS, label, fix)
    if clip.applied or not analysis.trace.steps or _is_used_otherwise(analysis, clip):
        return None
    between = "clip between backward() and step()"
    repair = Repair("move before", clip.site, step)
    if clip.too_late >= _TWICE:
        only_measures = clip.limit is not None and readers.is_result_read(clip.site)
        label = "a step has already applied these gradients"
        fix = f"{between}, on the parameters that are about to step"
        return Claim(
            Damage.NONE if only_measures else Damage.PARTIAL,
            where,
            _USELESS,
            label,
            fix,
            repair=repair,
        )
    if clip.cleared_unused >= _TWICE or (clip.too_early >= _TWICE and step is None):
        label = "no step applies the gradients of these parameters after it"
        fix = "clip the parameters of the optimizer that steps next"
        return Claim(Damage.PARTIAL, where, _USELESS, label, fix)
    if clip.too_early >= _TWICE and clip.leaves & analysis.has_gradient:
        return Claim(
            Damage.PARTIAL, where, _USELESS, "there are no gradients yet", between, repair=repair
        )
    return None


def _step_for(analysis: Analysis, clip: Clip) -> Site | None:
    return next((each.latest.site for each in analysis.stepped if each.leaves & clip.leaves), None)


def _is_used_otherwise(analysis: Analysis, clip: Clip) -> bool:
    """Do they wait for their optimizer's turn, or hand their gradients on, as to master weights?"""
    leaves = list(analysis.trace.each(clip.leaves))
    waits = any(leaf.optimizers and not any(o.steps for o in leaf.optimizers) for leaf in leaves)
    is_copied = analysis.stepped and any(leaf.updated and not leaf.optimizers for leaf in leaves)
    is_summed = clip.read and any(leaf.assigned_at for leaf in leaves)
    return bool(waits or is_copied or is_summed)
