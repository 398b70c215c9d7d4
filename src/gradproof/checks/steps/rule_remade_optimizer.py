"""An optimizer is made anew for every step, so its state is thrown away.

Adam then takes a step of the full rate along the gradient's sign, and momentum does nothing. It
gives the verdict `check`.

Bad:

```python
import torch

model = torch.nn.Linear(4, 1)
for _ in range(10):
    optimizer = torch.optim.Adam(model.parameters())  # <- here
    optimizer.zero_grad()
    model(torch.randn(8, 4)).square().mean().backward()
    optimizer.step()
```

Fixed:

```python
import torch

model = torch.nn.Linear(4, 1)
optimizer = torch.optim.Adam(model.parameters())
for _ in range(10):
    optimizer.zero_grad()
    model(torch.randn(8, 4)).square().mean().backward()
    optimizer.step()
```

Deliberate: plain SGD, which has no state; and an optimizer for new tensors each time.
"""

from __future__ import annotations

from collections.abc import Iterator

from gradproof.analysis.claims import Claim, Damage, Traits, count
from gradproof.analysis.facts import PATIENCE, Analysis
from gradproof.analysis.places import at
from gradproof.trace.training import Optimizer

TRAITS = Traits()


def find(analysis: Analysis) -> Iterator[Claim]:
    alike: dict[object, list[Optimizer]] = {}
    for optimizer in analysis.stepped:
        if optimizer.is_builtin and optimizer.kind not in ("SGD", "LBFGS"):
            alike.setdefault((optimizer.made, optimizer.leaves), []).append(optimizer)
    for first, *others in alike.values():
        if first.made and len(others) >= PATIENCE and all(each.calls == 1 for each in others):
            yield Claim(
                Damage.PARTIAL,
                at(first.made),
                f"{first.kind}'s state is thrown away on every step",
                f"makes a new optimizer for each of {count(len(others) + 1, 'step')}",
                "make it once, before the loop; to change the rate, set param_groups[0]['lr']",
                excuse="its state may be loaded each time",
            )
