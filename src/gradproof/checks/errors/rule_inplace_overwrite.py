"""An in-place operation overwrote a value that backward needs.

PyTorch raises "modified by an inplace operation" at `backward()`, far from the cause. This rule
names the line that overwrote the value and the line that needed it. An optimizer's step counts as
such a write. It also explains PyTorch's refusals to write to a leaf or to certain views.

Bad:

```python
import torch

model = torch.nn.Linear(4, 2)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(3):
    out = model(torch.randn(8, 4)).sigmoid()
    out += 1  # <- here
    optimizer.zero_grad()
    out.log().mean().backward()
    optimizer.step()
```

Fixed:

```python
import torch

model = torch.nn.Linear(4, 2)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(3):
    out = model(torch.randn(8, 4)).sigmoid()
    out = out + 1
    optimizer.zero_grad()
    out.log().mean().backward()
    optimizer.step()
```

Deliberate: an in-place operation that PyTorch accepts is never reported.
"""

from __future__ import annotations

from collections.abc import Iterator

from gradproof.analysis.claims import EVERYTHING, Claim, Damage, Repair, Traits
from gradproof.analysis.facts import Analysis
from gradproof.analysis.places import also, at, inside_library
from gradproof.trace import optable
from gradproof.trace.records import (
    Overwrite,
)

TRAITS = Traits(order=20, needs_operations=False, exact_step=True, grows_with_steps=True)


def find(analysis: Analysis) -> Iterator[Claim]:
    for found in analysis.trace.overwrites.values():
        if not found.error or analysis.is_intended(found.error):
            continue
        message, label, fix, repair = _describe(found)
        related = inside_library(found.site)
        if found.needed_by is not None:
            related += also(
                "the old value is needed for the gradient of the operation", found.needed_by.site
            )
        yield Claim(
            Damage.SEVERE,
            at(found.site),
            message,
            label,
            fix,
            related=related,
            details=[] if found.write else [found.error.partition("\n")[0]],
            repair=repair,
            step=found.step,
            explains=EVERYTHING,  # the run ended here, so it shows nothing about what would train
        )


def _describe(found: Overwrite) -> tuple[str, str, str, Repair | None]:
    if "leaf Variable" in found.error:
        return (
            "a tensor that is being trained is changed in place",
            "autograd can't record a write to a leaf",
            "to change the weights, do it under `with torch.no_grad():`; to compute with them, "
            "make a new tensor",
            None,
        )
    message = "backward needs a value that has been overwritten"
    op = found.write.op if found.write else ""
    if op == optable.STEP:
        fix = (
            "run every backward that needs these weights before the step, or compute that loss "
            "again after it; detach state that is carried over"
        )
        return message, "updates weights that a graph still needs", fix, None
    if op == "max_norm":
        fix = "look up the rows first, or use weight.clone() in what comes before the lookup"
        return message, "max_norm rescales the embedding's weight in place", fix, None
    if op == "setitem":
        fix = (
            "collect the pieces in a list and torch.stack them, use gradproof.ops.apply_at, "
            "or read from a .clone()"
        )
        return message, "writes into a tensor that was already used", fix, None
    if found.write is None and "modified by an inplace" in found.error:
        return (
            message,
            "needs the old value; the write was out of sight",
            "make that write out of place",
            None,
        )
    if found.write is None:
        message = "autograd can't record this in-place operation"
    fix = "compute a new tensor: x = x + y for x += y, x.op() for x.op_(), inplace=False in a layer"
    return (
        message,
        "changes the tensor in place",
        fix,
        Repair("out of place", found.site.instruction, found.write is None or found.write.of_view),
    )
