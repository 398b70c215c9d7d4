"""As written the loss stays near chance, and with one thing changed it falls.

This is the finding of `gradproof run --trials`, with both curves as evidence. It names a cure,
which may not be the cause. Without that flag there are only notes: updates under 3e-5 of the
weights, and a weight decay that outweighs the gradient.

Bad:

```python
import torch
from torch import nn
from torch.nn import functional as F

model = nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 3))
optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
for _ in range(100):
    x = torch.randn(32, 4)
    optimizer.zero_grad()
    F.cross_entropy(model(x), x[:, :3].argmax(1)).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1e-5)  # <- here
    optimizer.step()
```

Fixed:

```python
import torch
from torch import nn
from torch.nn import functional as F

model = nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 3))
optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
for _ in range(100):
    x = torch.randn(32, 4)
    optimizer.zero_grad()
    F.cross_entropy(model(x), x[:, :3].argmax(1)).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
```

Deliberate: a small rate in a long run. So a higher rate that learns faster is only a note.
"""

from __future__ import annotations

import statistics
from collections.abc import Iterator

from gradproof.analysis.claims import Claim, Damage, Traits
from gradproof.analysis.facts import Analysis
from gradproof.analysis.places import at
from gradproof.checks.learning.evidence import runs
from gradproof.report.learning import number

TRAITS = Traits(order=310, needs_operations=False)


def find(analysis: Analysis) -> Iterator[Claim]:
    for run in runs(analysis):
        history = run.history
        if run.site is None or not run.is_flat or history.is_rate_rising:
            continue
        if history.decay_over_gradient >= 3:
            message = f"the weight decay is {history.decay_over_gradient:.0f} times the gradient"
            fix = "lower weight_decay, or use AdamW, which keeps it apart from the gradient"
            yield Claim(Damage.NONE, at(run.site), message, "adds the decay to the gradient", fix)
        elif history.updates and 0 < (update := statistics.median(history.updates)) < 3e-5:
            message = f"a step moves the weights by only {update:.0e} of their size"
            label = f"has a rate of {number(history.latest.rate)}"
            yield Claim(
                Damage.NONE, at(run.site), message, label, "see whether --trials finds a cure"
            )
