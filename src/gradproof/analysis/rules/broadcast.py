"""A column meets a flat vector, and the loss averages the square that results.

`[N, 1] - [N]` has shape `[N, N]`: every prediction is compared with every target. The loss still
falls, towards predicting the mean.

Bad:

```python
import torch

model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
x, y = torch.randn(8, 4), torch.randn(8)
for _ in range(3):
    errors = model(x) - y  # <- here
    optimizer.zero_grad()
    errors.square().mean().backward()
    optimizer.step()
```

Fixed:

```python
import torch

model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
x, y = torch.randn(8, 4), torch.randn(8)
for _ in range(3):
    errors = model(x).squeeze(-1) - y
    optimizer.zero_grad()
    errors.square().mean().backward()
    optimizer.step()
```

Deliberate: an axis added just before (`[:, None]`, `unsqueeze`, `keepdim=True`), operands of equal
rank, and a square that is used as a matrix and not merely reduced.
"""

from __future__ import annotations

from collections.abc import Iterator

from gradproof.analysis.evidence.analysis import Analysis, also, at, inside_library
from gradproof.report import Finding


def find(analysis: Analysis) -> Iterator[Finding]:
    for backward in analysis.trace.backwards:
        for root in backward.roots:
            found = root.broadcast
            if found is not None and not found.site.third_party:
                left, right, result = (list(shape) for shape in found[2:])
                longer = max(left, right, key=len)
                yield Finding(
                    "broadcast",
                    "warning",
                    f"{left} and {right} broadcast to {result} on the way to the loss",
                    f"give both the same shape: squeeze the {longer}, or unsqueeze the other",
                    at(found.site),
                    related=inside_library(found.site)
                    + also("it is reduced to the loss", root.site),
                    label="pairs every element of one with every element of the other",
                )
