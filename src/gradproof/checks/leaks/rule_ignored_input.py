"""No prediction changes when the input does.

The model can then learn only the average target. A class token in front of a causal mask does this,
as does a mask that hides everything. It gives the verdict `check`.

Bad:

```python
import torch
from torch import nn
from torch.nn import functional as F

embed, head = nn.Embedding(20, 8), nn.Linear(8, 2)
body = nn.GRU(8, 8, batch_first=True)
optimizer = torch.optim.Adam(nn.ModuleList([embed, body, head]).parameters())
for _ in range(3):
    tokens = torch.randint(20, (4, 6))
    states, _ = body(F.pad(embed(tokens), (0, 0, 1, 0), value=1.0))
    loss = F.cross_entropy(head(states[:, 0]), tokens[:, 0] % 2)  # <- here
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
```

Fixed:

```python
import torch
from torch import nn
from torch.nn import functional as F

embed, head = nn.Embedding(20, 8), nn.Linear(8, 2)
body = nn.GRU(8, 8, batch_first=True)
optimizer = torch.optim.Adam(nn.ModuleList([embed, body, head]).parameters())
for _ in range(3):
    tokens = torch.randint(20, (4, 6))
    states, _ = body(F.pad(embed(tokens), (0, 0, 1, 0), value=1.0))
    loss = F.cross_entropy(head(states[:, -1]), tokens[:, 0] % 2)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
```

Deliberate: an input that is dropped for a whole batch now and then.
"""

from __future__ import annotations

from collections.abc import Iterator

from gradproof.analysis.claims import Claim, Damage, Traits
from gradproof.analysis.facts import Analysis
from gradproof.analysis.places import at, inside_library
from gradproof.checks.leaks.records import Kind, Probes

TRAITS = Traits(order=106)


def find(analysis: Analysis) -> Iterator[Claim]:
    for leak in analysis.trace.run_records[Probes].leaks:
        if leak.kind is Kind.IGNORED:
            yield Claim(
                Damage.PARTIAL,
                at(leak.place.site),
                "the predictions ignore the input",
                "nothing of the input gets past this",
                "",
                excuse="the input may be dropped for some batches",
                explains=analysis.never_nonzero,
                related=inside_library(leak.place.site),
                details=[leak.evidence],
            )
