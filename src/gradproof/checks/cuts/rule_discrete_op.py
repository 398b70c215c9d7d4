"""The only path to a loss term runs through a discrete choice.

argmax, a comparison, an integer cast, drawing an index, and strings give results that don't move
when their input moves a little. There is no gradient to send back, and casting the result to float
does not make one.

It is an error when a parameter that is meant to train gets no gradient in the whole run, and a
warning when one loss term sends none.

Bad:

```python
import torch
import torch.nn.functional as F

generator, critic = torch.nn.Linear(4, 5), torch.nn.Linear(5, 1)
optimizer = torch.optim.SGD([*generator.parameters(), *critic.parameters()], lr=0.1)
for _ in range(3):
    ids = generator(torch.randn(8, 4)).argmax(-1)  # <- here
    optimizer.zero_grad()
    critic(F.one_hot(ids, 5).float()).square().mean().backward()
    optimizer.step()
```

Fixed:

```python
import torch
from gradproof.ops import hard_one_hot

generator, critic = torch.nn.Linear(4, 5), torch.nn.Linear(5, 1)
optimizer = torch.optim.SGD([*generator.parameters(), *critic.parameters()], lr=0.1)
for _ in range(3):
    symbols = hard_one_hot(generator(torch.randn(8, 4)))
    optimizer.zero_grad()
    critic(symbols).square().mean().backward()
    optimizer.step()
```

Deliberate: pseudo-labels, masks, mined or matched indices, routing whose scores also weight the
result, and actions whose log-probability is in the loss.
"""

from __future__ import annotations

from collections.abc import Iterator

from gradproof.analysis.claims import Claim, Traits
from gradproof.analysis.facts import Analysis
from gradproof.checks.cuts.verdicts import verdicts
from gradproof.trace.records import (
    CutKind,
)

TRAITS = Traits(order=60, not_training=True)

_COMPARISONS = frozenset({"gt", "ge", "lt", "le", "eq", "ne", "bool", "isclose"})
_CASTS = frozenset({"long", "int", "short", "byte", "to", "type", "to_int", "to_index", "tensor"})
_RANKINGS = frozenset({"topk", "sort", "argsort", "kthvalue"})
_DRAWS = frozenset({"multinomial", "bernoulli", "poisson"})


def find(analysis: Analysis) -> Iterator[Claim]:
    for verdict in verdicts(analysis):
        if verdict.cut.kind is CutKind.DISCRETE:
            label, fix = _describe(
                verdict.cut.op.split()[0], verdict.cut.site.within("/distributions/")
            )
            yield verdict.claim(analysis, label, fix)


def _describe(op: str, sampled: bool) -> tuple[str, str]:
    if sampled or op in _DRAWS:
        return "a drawn value has no gradient", (
            "use gradproof.ops.hard_one_hot(logits, sample=True), or put the draw's log_prob in "
            "the loss, weighted by its reward"
        )
    if op in _COMPARISONS:
        return "a comparison has no gradient", (
            "use the soft value in the loss, or gradproof.ops.straight_through(hard, soft) to "
            "keep the hard one"
        )
    if op in _CASTS:
        return "an integer has no gradient", (
            "stay in floating point: interpolate between positions, or use "
            "gradproof.ops.straight_through(x.round(), x)"
        )
    if op in _RANKINGS:
        return "indices have no gradient", "multiply what they select by its scores (.values)"
    return "an index has no gradient", (
        "use the probabilities, or gradproof.ops.hard_one_hot(logits) for exact one-hots; "
        "gradproof.nn.OneHotEmbedding embeds them and gradproof.ops.drop_rows filters them"
    )
