"""A checkpoint is read, and its weights never reach the model.

Either nothing uses them while a fresh model of the same shapes runs, or `strict=False` hides that
the keys don't match, as with the `module.` of DistributedDataParallel.

Bad:

```python
import torch
from torch import nn
from torch.nn import functional as F

model = nn.Linear(4, 3)
saved = {f"module.{key}": value for key, value in nn.Linear(4, 3).state_dict().items()}
model.load_state_dict(saved, strict=False)  # <- here
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(10):
    x, y = torch.randn(32, 4), torch.randint(3, (32,))
    optimizer.zero_grad()
    F.cross_entropy(model(x), y).backward()
    optimizer.step()
```

Fixed:

```python
import torch
from torch import nn
from torch.nn import functional as F

model = nn.Linear(4, 3)
saved = {f"module.{key}": value for key, value in nn.Linear(4, 3).state_dict().items()}
model.load_state_dict({key.removeprefix("module."): value for key, value in saved.items()})
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(10):
    x, y = torch.randn(32, 4), torch.randint(3, (32,))
    optimizer.zero_grad()
    F.cross_entropy(model(x), y).backward()
    optimizer.step()
```

Deliberate: loading an adapter or a part of a model, where the keys that are given are used; and
reading a checkpoint for its best score, which is a note.
"""

from __future__ import annotations

from collections.abc import Iterator

from gradproof.analysis.claims import Claim, Damage, Traits, count
from gradproof.analysis.facts import Analysis
from gradproof.analysis.places import also, at
from gradproof.checks.learning.records import Loads

TRAITS = Traits(order=290, needs_operations=False, exact_step=True)


def find(analysis: Analysis) -> Iterator[Claim]:
    loads = analysis.trace.run_records[Loads]
    for found in loads.unapplied.values():
        is_sure = found.has_resumed or not (found.has_more and found.is_trained)
        yield Claim(
            Damage.LIKELY if is_sure else Damage.NONE,
            at(found.site),
            "weights are read, and never reach the model",
            "nothing uses the weights in this checkpoint",
            "pass them to model.load_state_dict()",
            related=also("a layer of the same shape runs with its initial weights", found.used_at),
            step=found.step,
        )
    for site, step, loaded, wanted, examples in loads.mismatches.values():
        names = zip(("the model has", "the checkpoint has"), examples, strict=False)
        yield Claim(
            Damage.LIKELY,
            at(site),
            f"only {loaded} of the model's {count(wanted, 'tensor')} are loaded",
            "the keys don't match, and strict=False hides that",
            "rename the checkpoint's keys to the model's, and check what this call returns",
            in_library=site.third_party,
            details=[", and ".join(f"{whose} {name!r}" for whose, name in names)],
            step=step,
        )
