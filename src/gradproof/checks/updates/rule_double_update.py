"""One gradient is applied twice.

The parameter is listed twice in one optimizer, or is in two optimizers that step on the same
backward pass. Or a loss is backpropagated alone and again in a sum. Or tied weights have been split
into two parameters that still share their memory, as `load_state_dict(assign=True)` and
`nn.Parameter(other.weight)` leave them: each then has its own moments and its own weight decay.

Bad:

```python
import torch

body, head = torch.nn.Linear(4, 4), torch.nn.Linear(4, 1)
model = torch.nn.Sequential(body, head)
slow = torch.optim.SGD(body.parameters(), lr=0.01)
fast = torch.optim.SGD(model.parameters(), lr=0.1)  # <- here
for _ in range(3):
    model.zero_grad()
    model(torch.randn(8, 4)).square().mean().backward()
    slow.step()
    fast.step()
```

Fixed:

```python
import torch

body, head = torch.nn.Linear(4, 4), torch.nn.Linear(4, 1)
model = torch.nn.Sequential(body, head)
slow = torch.optim.SGD(body.parameters(), lr=0.01)
fast = torch.optim.SGD(head.parameters(), lr=0.1)
for _ in range(3):
    model.zero_grad()
    model(torch.randn(8, 4)).square().mean().backward()
    slow.step()
    fast.step()
```

Deliberate: a parameter in two optimizers, each of which applies the gradient of its own loss.
Shared memory under SGD without weight decay, where two updates add up to the right one, is a note.
"""

from __future__ import annotations

from collections.abc import Iterator

from gradproof.analysis.claims import EVERYTHING, Claim, Damage, Traits
from gradproof.analysis.cut_uses import split_loss
from gradproof.analysis.facts import Analysis
from gradproof.analysis.places import also, at
from gradproof.trace.training import Optimizer, union

TRAITS = Traits(order=140)


def find(analysis: Analysis) -> Iterator[Claim]:
    for optimizer in analysis.stepped:
        applied = union(step.present for step in optimizer.steps)
        if leaves := optimizer.listed_twice & applied:
            fix = "list each parameter once: dict.fromkeys(parameters) drops the repeats"
            yield _claim(optimizer, leaves, "is given them twice", fix)
        if (leaves := optimizer.sharing_memory & applied).bit_count() > 1:
            label = "holds them as separate parameters, though they share their memory"
            fix = "tie them again before this line, as one parameter: b.weight = a.weight"
            claim = _claim(optimizer, leaves, label, fix)
            claim.damage = Damage.NONE if optimizer.is_linear else Damage.PARTIAL
            yield claim
        yield from _after_another(optimizer)
        yield from _counted_twice(optimizer)


def _after_another(optimizer: Optimizer) -> Iterator[Claim]:
    steps = [step for step in optimizer.steps if step.twice]
    if sum(step.count for step in steps) < 2 or (first := steps[0].applied_by) is None:
        return
    leaves = union(step.twice for step in steps)
    # The mistake is in the one that was given more than these.
    blamed, other = (optimizer, first) if optimizer.leaves & ~leaves else (first, optimizer)
    label = "holds parameters that another optimizer updates with the same gradient"
    claim = _claim(blamed, leaves, label, "leave them out of one of the two optimizers")
    claim.related, claim.step = also("the other optimizer was made", other.made), steps[0].number
    yield claim


def _counted_twice(optimizer: Optimizer) -> Iterator[Claim]:
    """One step gets a loss from its own backward, and again from that of a sum which it is in."""
    for mixture, leaves in {m: f for s in optimizer.steps for m, f in s.mixtures.items()}.items():
        first, second = mixture.first, mixture.second
        parts = split_loss(second, EVERYTHING)[0]
        if second.count > 1 and not parts.isdisjoint(first.roots):
            yield Claim(
                Damage.PARTIAL,
                at(second.site),
                "a loss is backpropagated twice for one step",
                "includes a loss whose gradient is already there",
                "backpropagate each term once: detach it in this sum, or remove the first call",
                leaves=leaves,
                related=also("it was first backpropagated", first.site),
                step=second.step,
            )


def _claim(optimizer: Optimizer, leaves: int, label: str, fix: str) -> Claim:
    where = at(optimizer.made or optimizer.latest.site)
    message = "updated twice on each step"
    return Claim(Damage.PARTIAL, where, message, label, fix, leaves=leaves, verb="are")
