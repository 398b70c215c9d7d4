"""The initial weights keep the model from learning.

A layer's units start equal and get equal updates, so they stay copies of each other. Or the weights
are so large that the units saturate, or the first loss is a hundred times chance.

Bad:

```python
import torch
from torch import nn
from torch.nn import functional as F

model = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 3))
for layer in model[::2]:
    nn.init.constant_(layer.weight, 0.1)  # <- here
    nn.init.zeros_(layer.bias)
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

model = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 3))
for layer in model[::2]:
    nn.init.xavier_uniform_(layer.weight)
    nn.init.zeros_(layer.bias)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(10):
    x, y = torch.randn(32, 4), torch.randint(3, (32,))
    optimizer.zero_grad()
    F.cross_entropy(model(x), y).backward()
    optimizer.step()
```

Deliberate: zeros in a last layer or a gate, and repeated kernels, whose units part after a step.
"""

from __future__ import annotations

from collections.abc import Iterator

from gradproof.analysis.claims import Claim, Damage, Traits
from gradproof.analysis.facts import Analysis
from gradproof.analysis.places import at, inside_library
from gradproof.checks.learning.evidence import Run, runs
from gradproof.checks.learning.records import FIRST_STEPS, Layer

TRAITS = Traits(order=27, needs_operations=False)

_DEFAULT = "keep the layer's own initialisation, or use nn.init.kaiming_normal_ or xavier_uniform_"
_LARGE_GAIN = 5


def find(analysis: Analysis) -> Iterator[Claim]:
    for run in runs(analysis):
        layers = [layer for layer in run.layers if layer.initialised]
        for layer in layers:
            if layer.initialised and (words := _fault(run, layer)):
                yield Claim(
                    Damage.PARTIAL,
                    at(layer.initialised),
                    words[0].format(name=analysis.module_of(layer.weight)),
                    words[1],
                    _DEFAULT,
                    related=inside_library(layer.initialised),
                    explains=run.leaves,
                )
                break


def _fault(run: Run, layer: Layer) -> tuple[str, str] | None:
    if len(layer.copies) >= FIRST_STEPS - 2 and layer.copies[-1] >= 0.5:
        message = "the units of {name} are copies of each other"
        return message, f"starts them equal, and {layer.copies[-1]:.0%} get equal updates"
    if layer.gain < _LARGE_GAIN or layer.is_normalised or not run.is_flat:
        return None
    label = f"makes the weights {layer.gain:.0f} times as large as keeps a signal's size"
    if layer.activation != "relu" and layer.stuck and layer.stuck[0] >= 0.4:
        return f"{layer.stuck[0]:.0%} of the units of {{name}} are saturated from the start", label
    if run.levels[0] >= 100:
        return f"the first loss is {run.levels[0]:,.0f} times chance", label
    return None
