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

Deliberate: a square that is used as a matrix; a sum that is only averaged, whose gradient is the
same; and an axis that the program added itself (`[:, None]`, `unsqueeze`, `keepdim=True`), unless
all that follows is a product or a squared distance to data, where pairing everything serves no
purpose.
"""

from __future__ import annotations

from collections.abc import Iterator

from gradproof.analysis.claims import Claim, Damage, Repair, Traits
from gradproof.analysis.facts import Analysis
from gradproof.analysis.places import also, at, inside_library
from gradproof.trace import optable
from gradproof.trace.records import (
    Broadcast,
)

TRAITS = Traits(order=90)

_LINEAR = optable.SUMS | optable.REDUCTIONS | optable.CASTS | optable.SCALINGS | {"neg"}
_SQUARES = frozenset({"square", "power", "mse_loss"})


def find(analysis: Analysis) -> Iterator[Claim]:
    for backward in analysis.trace.backwards:
        for root in backward.roots:
            # A loss that pairs a batch with itself, as an energy score does, thinks in pairs.
            paired = {each.result for each in root.broadcasts if each.same_source}
            for found in filter(_is_accident, root.broadcasts):
                left, right = list(found.left), list(found.right)
                is_own_affair = found.site.third_party and not found.has_constant
                yield Claim(
                    Damage.NONE if is_own_affair or found.result in paired else Damage.PARTIAL,
                    at(found.site),
                    f"{left} and {right} broadcast to {list(found.result)} on the way to the loss",
                    "pairs every element of one with every element of the other",
                    f"give both the same shape: squeeze the {max(left, right, key=len)}, "
                    "or unsqueeze the other",
                    related=inside_library(found.site)
                    + also("it is reduced to the loss", root.site),
                    repair=Repair("broadcast", found),
                    step=backward.step,
                    stands_alone=True,
                )


def _is_accident(found: Broadcast) -> bool:
    steps = (found.op, *found.then)
    bends = [op for op in steps if op not in _LINEAR]
    is_product = found.op in optable.SCALINGS
    if found.same_source or not (bends or is_product):
        return False
    if not found.axis_was_added:
        return True
    is_distance = len(bends) == 1 and bends[0] in _SQUARES and not is_product
    return found.has_constant and (is_distance or (is_product and not bends))
