"""The inputs are so large that the first layer's units saturate, or the loss explodes.

Raw pixels, or a column in thousands beside others near 1, reach a layer that no normalisation
follows, and the loss stays at chance.

Bad:

```python
import torch
from torch import nn
from torch.nn import functional as F

model = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 3))
optimizer = torch.optim.Adam(model.parameters())
for _ in range(10):
    x, y = 255 * torch.rand(32, 4), torch.randint(3, (32,))
    optimizer.zero_grad()
    F.cross_entropy(model(x), y).backward()  # <- here
    optimizer.step()
```

Fixed:

```python
import torch
from torch import nn
from torch.nn import functional as F

model = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 3))
optimizer = torch.optim.Adam(model.parameters())
for _ in range(10):
    x, y = 255 * torch.rand(32, 4), torch.randint(3, (32,))
    optimizer.zero_grad()
    F.cross_entropy(model(x / 255), y).backward()
    optimizer.step()
```

Deliberate: raw inputs into a BatchNorm, or into sinusoids. Huge targets and tiny inputs are notes,
since some models cope; `--trials` settles those.
"""

from __future__ import annotations

from collections.abc import Iterator

from gradproof.analysis.claims import Claim, Damage, Traits
from gradproof.analysis.facts import Analysis
from gradproof.analysis.places import at
from gradproof.checks.learning.evidence import LARGE_INPUT, Run, runs
from gradproof.checks.learning.records import Layer
from gradproof.report.learning import number

TRAITS = Traits(order=26, needs_operations=False)

_STANDARDISE = "subtract the mean of each {} and divide by its standard deviation"


def find(analysis: Analysis) -> Iterator[Claim]:
    for run in runs(analysis):
        if not (run.is_flat or run.has_diverged or run.has_exploded):
            continue
        for layer in run.inputs:
            size = layer.input_rms or 0.0
            if not layer.is_normalised and (size >= LARGE_INPUT or 0 < size < 0.01):
                effect = _effect(run, layer) if size >= LARGE_INPUT else ""
                yield Claim(
                    Damage.PARTIAL if effect else Damage.NONE,
                    at(layer.fed_at or layer.site),
                    f"the inputs have a size of {number(size)}{effect and f', and {effect}'}",
                    f"gives {analysis.module_of(layer.weight)} "
                    f"values up to {number(layer.input_peak)}",
                    _STANDARDISE.format("feature"),
                    explains=run.leaves if effect else 0,
                )
        if run.line and (run.target_rms or 0) >= LARGE_INPUT:
            message = f"the targets have a size of {number(run.target_rms)}"
            fix = _STANDARDISE.format("target")
            is_cause = run.has_diverged and run.levels[0] >= 100
            damage = Damage.PARTIAL if is_cause else Damage.NONE
            yield Claim(
                damage,
                at(run.line.site),
                message,
                "compares them with the output",
                fix,
                explains=run.leaves if is_cause else 0,
            )


def _effect(run: Run, layer: Layer) -> str:
    stuck = layer.stuck[0] if layer.stuck else 0.0
    if layer.activation == "relu" and stuck >= 0.9:
        return f"{stuck:.0%} of the first ReLUs never switch"
    if layer.activation != "relu" and stuck >= 0.5:
        return f"{stuck:.0%} of the first {layer.activation} units are saturated"
    if run.has_exploded:
        return f"the gradient explodes ({max(run.history.gradients):.0e})"
    if run.has_diverged:
        return "the run diverges"
    if run.target_rms is None and run.levels and run.levels[0] >= 100:
        return f"the first loss is {run.levels[0]:,.0f} times chance"
    return run.early_damage or run.dying_units
