"""A schedule takes the learning rate to next to nothing, early in the run.

Usually it counts epochs and is stepped after each batch, or it starts at 0 and is never stepped.

Bad:

```python
import torch
from torch import nn
from torch.nn import functional as F

model = nn.Linear(4, 3)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, gamma=0.1)
for _ in range(10):
    x, y = torch.randn(32, 4), torch.randint(3, (32,))
    optimizer.zero_grad()
    F.cross_entropy(model(x), y).backward()
    optimizer.step()
    schedule.step()  # <- here
```

Fixed:

```python
import torch
from torch import nn
from torch.nn import functional as F

model = nn.Linear(4, 3)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, gamma=0.1)
for _ in range(10):
    x, y = torch.randn(32, 4), torch.randint(3, (32,))
    optimizer.zero_grad()
    F.cross_entropy(model(x), y).backward()
    optimizer.step()
schedule.step()
```

Deliberate: a schedule that ends at 0 with the run, and one that follows a metric. A rate that is
under a thousandth of its peak for over half of a guarded run gives the verdict `check`.
"""

from __future__ import annotations

from collections.abc import Iterator

from gradproof.analysis.claims import Claim, Damage, Traits, count
from gradproof.analysis.facts import PATIENCE, Analysis
from gradproof.analysis.places import also, at
from gradproof.checks.learning.evidence import runs
from gradproof.checks.learning.records import FIRST_STEPS
from gradproof.report.learning import number

TRAITS = Traits(order=105, needs_operations=False, grows_with_steps=True)


def find(analysis: Analysis) -> Iterator[Claim]:
    for run in runs(analysis):
        history, schedule = run.history, run.history.schedule
        if schedule is None or schedule.follows_metric or history.dead_steps < PATIENCE:
            continue
        if not history.peak_rate:
            if schedule.stepped is None and analysis.is_settled:
                message = f"the learning rate has been 0 for {count(history.dead_steps, 'step')}"
                label = "starts at 0, and is never stepped"
                fix = "call its step() after each of the optimizer's"
                yield Claim(
                    Damage.SEVERE, at(schedule.made), message, label, fix, leaves=run.leaves
                )
            continue
        alive = history.count - history.dead_steps
        if history.dead_steps >= alive or (alive < FIRST_STEPS and history.dead_steps >= 5):
            is_early = alive < FIRST_STEPS or history.dead_steps >= 4 * alive
            site = schedule.stepped or schedule.made
            yield Claim(
                Damage.PARTIAL,
                at(schedule.made if site.third_party else site),
                f"the learning rate is next to nothing from step {history.dead_since} on",
                f"takes it from {number(history.peak_rate)} to {number(history.latest.rate)}",
                "give the schedule its length in the unit that it is stepped in: batches or epochs",
                excuse="" if is_early else "the schedule may have come to its planned end",
                related=also(f"the {schedule.kind} is made", schedule.stepped and schedule.made),
                step=history.dead_since,
                explains=run.leaves,
            )
