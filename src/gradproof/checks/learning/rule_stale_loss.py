"""A loss is backpropagated again after the weights have moved.

With `retain_graph=True` PyTorch may not complain. Each step then applies the gradient of the first
weights, and the printed loss never changes.

Bad:

```python
import torch

point = torch.zeros(2, requires_grad=True)
optimizer = torch.optim.SGD([point], lr=0.1)
distance = (point - 1).square().sum()
for _ in range(5):
    optimizer.zero_grad()
    distance.backward(retain_graph=True)  # <- here
    optimizer.step()
```

Fixed:

```python
import torch

point = torch.zeros(2, requires_grad=True)
optimizer = torch.optim.SGD([point], lr=0.1)
for _ in range(5):
    optimizer.zero_grad()
    (point - 1).square().sum().backward()
    optimizer.step()
```

Deliberate: one graph that serves two optimizers within a step.
"""

from __future__ import annotations

from collections.abc import Iterator

from gradproof.analysis.claims import Claim, Damage, Traits
from gradproof.analysis.facts import Analysis
from gradproof.analysis.places import at
from gradproof.checks.learning.records import StaleLosses

TRAITS = Traits(order=45, exact_step=True)


def find(analysis: Analysis) -> Iterator[Claim]:
    for site, (step, leaves) in analysis.trace.run_records[StaleLosses].items():
        if any(leaf.updated for leaf in analysis.trace.each(leaves)):
            yield Claim(
                Damage.PARTIAL,
                at(site),
                "the same loss is backpropagated again after the weights have moved",
                "gives the gradient of the old weights",
                "compute the forward pass and the loss inside the loop, and drop retain_graph=True",
                step=step,
            )
