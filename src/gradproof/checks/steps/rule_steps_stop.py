"""The optimizer stops stepping, while the same backward pass goes on.

Usually a counter for accumulation has skipped the value that it waits for. It is found after 100
passes, and ten times as many as a step ever took.

Bad:

```python
import torch

model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for batch in range(300):
    model(torch.randn(8, 4)).square().mean().backward()
    if batch % 2 and batch < 40:
        optimizer.step()  # <- here
        optimizer.zero_grad()
```

Fixed:

```python
import torch

model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for batch in range(300):
    model(torch.randn(8, 4)).square().mean().backward()
    if batch % 2:
        optimizer.step()
        optimizer.zero_grad()
```

Deliberate: passes from another line after the training, as for saliency maps.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from gradproof.analysis.claims import Claim, Damage, Traits
from gradproof.analysis.facts import Analysis
from gradproof.analysis.places import also, at
from gradproof.source.sites import Site
from gradproof.trace.training import Step

TRAITS = Traits(needs_operations=False, exact_step=True)


@dataclass
class Wait:
    """The backward passes from one line since the last step."""

    backward: Site | None = None
    passes: int = 0
    longest: int = 0  # that a step has followed
    applied: Site | None = None  # the line of the pass before the last step
    step: Step | None = None

    @property
    def too_many(self) -> int:
        return max(100, 10 * self.longest)


def find(analysis: Analysis) -> Iterator[Claim]:
    wait = analysis.trace.run_records[Wait]
    if wait.step and wait.backward is wait.applied and wait.passes >= wait.too_many:
        yield Claim(
            Damage.PARTIAL,
            at(wait.step.site),
            f"no step has followed the last {wait.passes:,} backward passes",
            f"last ran in step {wait.step.number}",
            "look at the condition around it: a counter may have skipped its value",
            related=also("their gradients come from the backward", wait.backward),
            step=wait.step.number + 1,
        )
