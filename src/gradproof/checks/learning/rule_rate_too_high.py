"""The steps are so large that the run diverges, or its units die.

The loss and the gradient both grow a hundredfold; or the loss stays at chance while the first
updates are as large as the weights, or switch half of a layer's units off for good; or momentum is
1 or more. A NaN or a dead layer that follows is not reported by itself.

Bad:

```python
import torch
from torch import nn
from torch.nn import functional as F

model = nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=3.0)  # <- here
for _ in range(10):
    x = torch.randn(32, 4)
    optimizer.zero_grad()
    F.mse_loss(model(x), x[:, :1]).backward()
    optimizer.step()
```

Fixed:

```python
import torch
from torch import nn
from torch.nn import functional as F

model = nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(10):
    x = torch.randn(32, 4)
    optimizer.zero_grad()
    F.mse_loss(model(x), x[:, :1]).backward()
    optimizer.step()
```

Deliberate: a range test, whose rate rises until the loss does; and a spike from which the loss
recovers.
"""

from __future__ import annotations

from collections.abc import Iterator

from gradproof.analysis.claims import Claim, Damage, Traits
from gradproof.analysis.facts import Analysis
from gradproof.analysis.places import at
from gradproof.checks.learning.evidence import Run, runs
from gradproof.report.learning import number
from gradproof.source.sites import Site

TRAITS = Traits(order=28, needs_operations=False, grows_with_steps=True)

_LOWER = "lower the learning rate; try a tenth"


def find(analysis: Analysis) -> Iterator[Claim]:
    for run in runs(analysis):
        if run.site is not None and (claim := _claim(run, run.site)):
            claim.explains = run.leaves if claim.severity != "note" else 0
            yield claim


def _claim(run: Run, site: Site) -> Claim | None:
    history = run.history
    rate = (
        f"has a rate of {number(history.latest.rate)}" if history.latest.rate else "sets the rate"
    )
    if history.momentum >= 1:
        message = f"a momentum of {history.momentum:g} never forgets a gradient"
        return Claim(
            Damage.PARTIAL, at(site), message, "sets the momentum", "use one below 1, such as 0.9"
        )
    if run.has_diverged and not history.maximizes:
        first, last = history.highs[0], history.highs[-1]
        is_falling = last.loss < 0
        onset = next(each for each in history.highs if abs(each.loss) >= 10 * abs(first.loss))
        claim = Claim(
            Damage.NONE if history.is_range_test else Damage.PARTIAL,
            at(site),
            f"the run diverges: the loss goes from {number(first.loss)} to {number(last.loss)}",
            rate,
            "the loss has no lower bound: check its sign and its inputs" if is_falling else _LOWER,
            excuse="a critic's score has no bound" if is_falling and run.growth < 1e5 else "",
            details=[
                "the gradient grows "
                f"{max(history.gradients) / min(filter(None, history.gradients)):.0e} times"
            ],
            step=onset.step,
        )
        if history.added_pass is not None:  # a lower rate would only hide it
            claim.location, claim.label = at(history.added_pass), "adds its gradient to that step"
            claim.fix = "if it should not train, use autograd.grad, or call zero_grad() after it"
        return claim
    if not run.early_damage:
        return None
    message = "the first updates are too large, and the loss stays at chance"
    return Claim(Damage.PARTIAL, at(site), message, rate, _LOWER, details=[run.early_damage])
