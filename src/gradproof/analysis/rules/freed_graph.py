"""Backward runs through a graph that an earlier backward has freed.

A tensor was carried from one backward pass into the next together with its history: a recurrent
state, a running total, something computed once before the loop, or a value that two losses share.
`retain_graph=True` silences the error, but it keeps every step's graph alive and sends gradient
through weights that have since changed.

Bad:

```python
import torch

cell = torch.nn.GRUCell(2, 3)
optimizer = torch.optim.SGD(cell.parameters(), lr=0.1)
state = torch.zeros(4, 3)
for _ in range(3):
    state = cell(torch.randn(4, 2), state)  # <- here
    optimizer.zero_grad()
    state.square().mean().backward()
    optimizer.step()
```

Fixed:

```python
import torch

cell = torch.nn.GRUCell(2, 3)
optimizer = torch.optim.SGD(cell.parameters(), lr=0.1)
state = torch.zeros(4, 3)
for _ in range(3):
    state = cell(torch.randn(4, 2), state.detach())
    optimizer.zero_grad()
    state.square().mean().backward()
    optimizer.step()
```

Deliberate: nothing is reported unless PyTorch raises.
"""

from __future__ import annotations

from collections.abc import Iterator

from gradproof.analysis.evidence.analysis import Analysis, also, at
from gradproof.report import Finding
from gradproof.source.sites import Site
from gradproof.trace import optable
from gradproof.trace.records import Reuse, Value

_MESSAGE = "backward runs through a graph that has been freed"


def find(analysis: Analysis) -> Iterator[Finding]:
    for reuse in analysis.trace.reuses.values():
        analysis.explained = -1  # the run ended here, so it shows nothing about what would train
        site, label, fix = _describe(analysis, reuse)
        related = []
        if reuse.carried is not None and reuse.earlier is not None:
            related += also("the tensor was made, before the earlier backward,", reuse.carried.site)
            related += also("its graph was freed", reuse.earlier.site)
        if reuse.used_again is not None and reuse.used_again.site is not site:
            related += also("it is used again", reuse.used_again.site)
        yield Finding("freed-graph", "error", _MESSAGE, fix, at(site), [], related, label)


def _describe(analysis: Analysis, reuse: Reuse) -> tuple[Site, str, str]:
    carried, again, earlier = reuse.carried, reuse.used_again, reuse.earlier
    if carried is None or earlier is None or again is None:
        return (
            reuse.backward.site,
            "runs a second time on the same graph",
            ("compute the loss again before each backward"),
        )
    if earlier.site is not reuse.backward.site and not carried.leaves & earlier.used:
        first = next((value for value in earlier.values if carried in value.inputs), None)
        if first is not None and earlier.used:  # such as a discriminator's loss on live samples
            return (
                first.site,
                "takes the tensor with a history that this loss does not train",
                ("pass tensor.detach() here, and leave the graph to the loss that needs it"),
            )
        return (
            reuse.backward.site,
            "shares part of its graph with an earlier backward",
            ("add the losses and call backward once, or compute the shared part again"),
        )
    if again.serial < reuse.freed_at:
        return (
            reuse.backward.site,
            "shares part of its graph with an earlier backward",
            (
                "add the losses and call backward once, or detach the shared tensor in the loss "
                "that should not train it"
            ),
        )
    if not _is_recomputed(carried, reuse):
        return (
            again.site,
            "uses a tensor that was computed once, before an earlier backward",
            ("compute it again on every step; if it is meant to be constant, detach it"),
        )
    if again.op in optable.SUMS and again.scalar:
        return (
            again.site,
            "adds to a total that still holds an earlier step's graph",
            ("start the total from 0 on every step; for logging, add loss.item()"),
        )
    return (
        again.site,
        "uses a tensor from the previous step, with its history",
        ("detach it between steps: state = state.detach()"),
    )


def _is_recomputed(carried: Value, reuse: Reuse) -> bool:
    return any(v.site is carried.site and v.serial > reuse.freed_at for v in reuse.backward.values)
