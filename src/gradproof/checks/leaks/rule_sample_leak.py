"""One sample's prediction depends on another sample's input.

A `view` in place of a `permute`, a missing `batch_first=True`, or a softmax along the wrong axis
mixes the batch. The loss still falls, and the predictions change with the batch size.

Bad:

```python
import torch
from torch import nn
from torch.nn import functional as F

embed, head = nn.Embedding(20, 8), nn.Linear(8, 2)
body = nn.GRU(8, 8)  # <- here
optimizer = torch.optim.Adam(nn.ModuleList([embed, body, head]).parameters())
for _ in range(3):
    tokens = torch.randint(20, (4, 6))
    states, _ = body(embed(tokens))
    loss = F.cross_entropy(head(states[:, -1]), tokens[:, 0] % 2)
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
    states, _ = body(embed(tokens))
    loss = F.cross_entropy(head(states[:, -1]), tokens[:, 0] % 2)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
```

Deliberate: BatchNorm and expert routing, which are held still; and mixing by products, means or
indexing, or of a single set, as in contrastive losses, mixup and graphs, which is a note.
"""

from __future__ import annotations

from collections.abc import Iterator

from gradproof.analysis.claims import Claim, Damage, Repair, Traits
from gradproof.analysis.facts import Analysis
from gradproof.analysis.places import also, at, inside_library
from gradproof.checks.leaks.records import Kind, Leak, Probes
from gradproof.source import syntax
from gradproof.trace import optable

TRAITS = Traits(order=200)

_SEQUENCE_LAYERS = optable.RECURRENT | {"multi_head_attention_forward"}
_ALONG_AN_AXIS = (
    "softmax",
    "log_softmax",
    "normalize",
    "layer_norm",
    "scaled_dot_product_attention",
)
_MESSAGE = "the samples of a batch are mixed"


def find(analysis: Analysis) -> Iterator[Claim]:
    probes = analysis.trace.run_records[Probes]
    for leak in probes.leaks:
        if leak.kind is Kind.SAMPLES:
            claim = _scrambled(leak) or _along_the_batch(leak)
            claim.details, claim.stands_alone = [leak.evidence], True
            yield claim


def _scrambled(leak: Leak) -> Claim | None:
    if (place := leak.scramble) is None:
        return None
    before, after = map(list, place.shapes)
    label = f"reads {before} as {after}, without putting the elements in that order"
    fix = "move the axes with permute or transpose, and only then reshape"
    if place.op == "repeat":
        label, fix = "tiles the whole batch, and not each sample", "use repeat_interleave"
    related = inside_library(place.site) + also("the samples meet", leak.place.site)
    repair = Repair("permute", place.site.instruction, *place.shapes)
    return Claim(
        Damage.PARTIAL, at(place.site), _MESSAGE, label, fix, related=related, repair=repair
    )


def _along_the_batch(leak: Leak) -> Claim:
    place, site = leak.place, leak.place.site
    is_recurrent = place.op in optable.RECURRENT
    is_accident = place.op in _SEQUENCE_LAYERS or place.op in _ALONG_AN_AXIS
    is_accident &= not leak.is_single or (is_recurrent and leak.is_shuffled)
    claim = Claim(
        Damage.LIKELY if is_accident else Damage.NONE,
        at(site),
        _MESSAGE,
        f"{place.op} runs along the batch axis",
        "give it the axis of the features or of the positions" if is_accident else "",
        related=inside_library(site),
    )
    if place.op in _SEQUENCE_LAYERS and is_accident:
        claim.label = "takes the batch axis for the axis of the positions"
        claim.fix = "give the layer a batch_first that fits its input, or transpose the input"
        made = place.made and syntax.called_name(syntax.node_at(place.made.instruction))
        if place.made and made in optable.TAKE_BATCH_FIRST and not leak.is_single:
            claim.location, claim.related = at(place.made), also("it is called", site)
            claim.repair = Repair("batch_first", place.made.instruction)
    return claim
