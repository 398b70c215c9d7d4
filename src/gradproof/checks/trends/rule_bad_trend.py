"""Over a guarded run, a module stalls, or its gradient explodes or vanishes.

These are the words in the guard's table. When no other rule knows a cause, they give the verdict
`check`, so that a table never contradicts an "ok".

Bad:

```python
import torch

body, head = torch.nn.Linear(4, 4), torch.nn.Linear(4, 1)
first = torch.optim.SGD(body.parameters(), lr=0.01)
second = torch.optim.SGD(head.parameters(), lr=0.01)
for step in range(200):
    first.zero_grad(), second.zero_grad()
    head(body(torch.randn(8, 4))).sub(1).abs().mean().backward()
    second.step()
    if step < 40:
        first.step()  # <- here
```

Fixed:

```python
import torch

body, head = torch.nn.Linear(4, 4), torch.nn.Linear(4, 1)
first = torch.optim.SGD(body.parameters(), lr=0.01)
second = torch.optim.SGD(head.parameters(), lr=0.01)
for step in range(200):
    first.zero_grad(), second.zero_grad()
    head(body(torch.randn(8, 4))).sub(1).abs().mean().backward()
    second.step()
    first.step()
```

Deliberate: training in stages, and a loss that has reached its minimum.
"""

from __future__ import annotations

from collections.abc import Iterator

from gradproof.analysis.claims import Claim, Damage, Traits
from gradproof.analysis.facts import Analysis
from gradproof.analysis.places import at
from gradproof.checks.trends.section import course_of, members_of
from gradproof.report import course
from gradproof.trace.training import bits

TRAITS = Traits(of_whole_run=True, not_training=True)


def find(analysis: Analysis) -> Iterator[Claim]:
    members, whole = members_of(analysis), course_of(analysis)
    for track in course.tracks(whole, len(members)) if whole else ():
        leaves = [leaf for module in track.modules for leaf in members[module]]
        optimizers = [each for leaf in leaves for each in leaf.optimizers]
        site = next(filter(None, (each.stepped_at for each in optimizers)), None)
        if track.trends and site:
            yield Claim(
                Damage.PARTIAL,
                at(site),
                f"{track.label} is {', '.join(track.trends.values())}",
                "updates it",
                "",
                leaves=bits(leaves),
                excuse="no rule has found a cause",
            )
