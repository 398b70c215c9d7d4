"""The model is trained in eval mode, or measured in training mode.

After a validation, or after `from_pretrained`, a model stays in eval mode: dropout is off, and
BatchNorm neither normalises by the batch nor learns its statistics. A score that is taken in
training mode is too low and noisy, and changes those statistics. Most of these come after the first
steps, so use `--guard`.

Bad:

```python
import torch
from torch import nn
from torch.nn import functional as F

model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(), nn.Linear(8, 3))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(5):
    x, y = torch.randn(32, 4), torch.randint(3, (32,))
    optimizer.zero_grad()
    F.cross_entropy(model(x), y).backward()
    optimizer.step()
with torch.no_grad():
    print(F.cross_entropy(model(x), y))  # <- here
```

Fixed:

```python
import torch
from torch import nn
from torch.nn import functional as F

model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(), nn.Linear(8, 3))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(5):
    x, y = torch.randn(32, 4), torch.randint(3, (32,))
    optimizer.zero_grad()
    F.cross_entropy(model(x), y).backward()
    optimizer.step()
model.eval()
with torch.no_grad():
    print(F.cross_entropy(model(x), y))
```

Deliberate: Monte Carlo dropout, whose passes are averaged; a teacher, whose output is trained on;
layers that are switched one by one, such as frozen statistics; and an `eval()` just before
training, to turn dropout off, which is a note.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator

from gradproof.analysis.claims import Claim, Damage, Traits
from gradproof.analysis.facts import Analysis
from gradproof.analysis.places import also, at
from gradproof.checks.learning.records import EvalMode, EvalModes, Noise, Noises
from gradproof.source import syntax
from gradproof.source.sites import Site

TRAITS = Traits(order=24, needs_operations=False, exact_step=True)


def find(analysis: Analysis) -> Iterator[Claim]:
    records = analysis.trace.run_records
    yield from map(_trained_in_eval_mode, records[EvalModes].values())
    for noise in records[Noises].values():
        if not (noise.ignores_mode and _states_mode(noise.site)):
            yield _measured_in_training_mode(noise)


def _trained_in_eval_mode(found: EvalMode) -> Claim:
    is_left_over = found.was_measured and (found.had_trained or found.has_returned)
    is_accident = found.is_loader or (is_left_over and not found.site.third_party)
    effect = "dropout is off" if found.layers == "dropout" else "BatchNorm uses stored statistics"
    return Claim(
        Damage.LIKELY if is_accident or found.has_no_statistics else Damage.NONE,
        at(found.site),
        f"the model is trained in eval mode, so {effect}",
        "returns the model in eval mode" if found.is_loader else "no train() follows this",
        "call model.train() before each stretch of training",
        details=["BatchNorm has never seen a batch, so it does nothing"] * found.has_no_statistics,
        step=found.step,
        explains=found.leaves if found.has_no_statistics else 0,
    )


def _measured_in_training_mode(noise: Noise) -> Claim:
    effect = "dropout on" if noise.layers == "dropout" else "BatchNorm in training mode"
    label, fix = "runs in training mode", "call model.eval() first, and model.train() afterwards"
    if noise.ignores_mode:
        label, fix = "F.dropout is on by default, in any mode", "pass training=self.training"
    elif noise.switched_on:
        label, fix = (
            "switches training mode on, though gradients are off",
            "move it after the scoring",
        )
    site = noise.switched_on or noise.site
    is_elsewhere = noise.scored and noise.scored.location.line != site.location.line
    return Claim(
        Damage.LIKELY,
        at(site),
        f"the model is scored with {effect}",
        label,
        fix,
        in_library=site.third_party,
        related=also("its output is scored", noise.scored if is_elsewhere else None),
        step=noise.step,
    )


def _states_mode(site: Site) -> bool:
    """The call's arguments look the same whether `training=True` was passed or is the default."""
    call = syntax.node_at(site.instruction)
    if not isinstance(call, ast.Call):
        return True
    return len(call.args) > 2 or any(each.arg in ("training", None) for each in call.keywords)
