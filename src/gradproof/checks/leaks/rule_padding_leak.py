"""Padding changes the predictions for real tokens, or counts in the loss.

Predictions then depend on how long the other rows of a batch are. Models often learn to live with
that, so it never fails a run: attention to padding, and scored padding, give the verdict `check`.

Bad:

```python
import torch
from torch import nn
from torch.nn import functional as F

embed, head = nn.Embedding(20, 8), nn.Linear(8, 2)
body = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
optimizer = torch.optim.Adam(nn.ModuleList([embed, body, head]).parameters())
for _ in range(3):
    tokens = torch.randint(1, 20, (4, 9)) * (torch.arange(9) < torch.tensor([[9], [3], [5], [6]]))
    states = body(embed(tokens))  # <- here
    loss = F.cross_entropy(head(states[:, 0]), tokens[:, 0] % 2)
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
body = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
optimizer = torch.optim.Adam(nn.ModuleList([embed, body, head]).parameters())
for _ in range(3):
    tokens = torch.randint(1, 20, (4, 9)) * (torch.arange(9) < torch.tensor([[9], [3], [5], [6]]))
    states = body(embed(tokens), src_key_padding_mask=tokens == 0)
    loss = F.cross_entropy(head(states[:, 0]), tokens[:, 0] % 2)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
```

Deliberate: padding that a convolution, a mean or a recurrent layer reads, which is a plain note.
"""

from __future__ import annotations

from collections.abc import Iterator

from gradproof.analysis.claims import Claim, Damage, Traits
from gradproof.analysis.facts import Analysis
from gradproof.analysis.places import at, inside_library
from gradproof.checks.leaks.records import Kind, Probes

TRAITS = Traits(order=220)

_MAY_COPE = "a model can learn to pass over padding"


def find(analysis: Analysis) -> Iterator[Claim]:
    for leak in analysis.trace.run_records[Probes].leaks:
        place = leak.place
        if leak.kind is Kind.PADDING_SCORED:
            message, label = "padding counts in the loss", "scores the padded positions too"
            fix = "pass ignore_index with the padding value, or set those labels to -100"
            is_shown = leak.share > 0.1
        elif leak.kind is Kind.PADDING_READ:
            message, label = (
                "padding changes the predictions",
                f"{place.op} reads the padded positions",
            )
            is_shown = "attention" in place.op or place.op in ("softmax", "masked_fill")
            fix = (
                "pass a mask that hides them"
                if is_shown
                else "mask them, or use each row's own length"
            )
        else:
            continue
        yield Claim(
            Damage.PARTIAL if is_shown else Damage.NONE,
            at(place.site),
            message,
            label,
            fix,
            excuse=_MAY_COPE if is_shown else "",
            related=inside_library(place.site),
            details=[leak.evidence],
        )
