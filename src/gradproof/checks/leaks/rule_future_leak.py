"""A prediction can read its own target, or what comes after it; or the labels are shifted wrongly.

It applies when the targets are the input, moved on. Without a causal mask, or with unshifted
labels, the loss falls beautifully and the model generates nonsense. Hugging Face models shift
`labels` themselves, so labels that are shifted beforehand skip a token. Packed documents whose
positions restart must not read each other.

Bad:

```python
import torch
from torch import nn
from torch.nn import functional as F

embed, head = nn.Embedding(20, 8), nn.Linear(8, 20)
body = nn.GRU(8, 8, batch_first=True)
optimizer = torch.optim.Adam(nn.ModuleList([embed, body, head]).parameters())
for _ in range(3):
    tokens = torch.randint(20, (4, 9))
    scores = head(body(embed(tokens))[0]).transpose(1, 2)
    loss = F.cross_entropy(scores, tokens)  # <- here
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
```

Fixed:

```python
import torch
from torch import nn
from torch.nn import functional as F

embed, head = nn.Embedding(20, 8), nn.Linear(8, 20)
body = nn.GRU(8, 8, batch_first=True)
optimizer = torch.optim.Adam(nn.ModuleList([embed, body, head]).parameters())
for _ in range(3):
    tokens = torch.randint(20, (4, 9))
    scores = head(body(embed(tokens))[0]).transpose(1, 2)
    loss = F.cross_entropy(scores[:, :, :-1], tokens[:, 1:])
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
```

Deliberate: masked and prefix language models, whose scored positions don't see their targets; and
autoencoders, which are a note.
"""

from __future__ import annotations

from collections.abc import Iterator

from gradproof.analysis.claims import Claim, Damage, Traits
from gradproof.analysis.facts import Analysis
from gradproof.analysis.places import at, inside_library
from gradproof.checks.leaks.records import Kind, Probes
from gradproof.trace import optable

TRAITS = Traits(order=210)

# The message, the label and the fix.
_WORDS = {
    Kind.FUTURE: (
        "a prediction reads its own target, or what comes after it",
        "{op} lets later positions into earlier ones",
        "let each position read only itself and those before it",
    ),
    Kind.DOCUMENTS: (
        "packed documents read each other",
        "{op} crosses the boundary between them",
        "mask each document from the others, or reset the state where the positions restart",
    ),
    Kind.UNSHIFTED: (
        "the labels are not shifted, so the model only has to copy its input",
        "scores each position against its own token",
        "score position t against token t + 1: logits[:, :-1] and labels[:, 1:]",
    ),
    Kind.SHIFTED_TWICE: (
        "the labels are shifted twice, so the model learns to skip a token",
        "scores position t against token t + 2",
        "shift them once; a Hugging Face model does that itself, so pass labels=input_ids",
    ),
}


def _how(op: str) -> str:
    if op in optable.RECURRENT:
        return ": run it in one direction"
    if op.startswith("conv") or op == "pad":
        return ": pad on the left only"
    if op == "softmax" or "attention" in op:
        return ": use a causal mask"
    return ""


def find(analysis: Analysis) -> Iterator[Claim]:
    for leak in analysis.trace.run_records[Probes].leaks:
        if leak.kind in _WORDS:
            message, label, fix = _WORDS[leak.kind]
            yield Claim(
                Damage.NONE if leak.reads_ahead else Damage.PARTIAL,
                at(leak.place.site),
                message,
                label.format(op=leak.place.op),
                fix + (_how(leak.place.op) if leak.kind is Kind.FUTURE else ""),
                related=inside_library(leak.place.site),
                details=[leak.evidence],
                stands_alone=True,
            )
