"""A loss function is given something other than what it is defined for.

Probabilities where it wants logits, or the reverse; a softmax along another axis; the wrong side of
`kl_div`; targets outside what the output can reach; or labels that are all ignored. The loss often
still falls, slowly or towards minus infinity.

Bad:

```python
import torch
from torch import nn
from torch.nn import functional as F

model = nn.Linear(4, 3)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(10):
    x, y = torch.randn(32, 4), torch.randint(3, (32,))
    optimizer.zero_grad()
    scores = model(x).softmax(1)  # <- here
    F.cross_entropy(scores, y).backward()
    optimizer.step()
```

Fixed:

```python
import torch
from torch import nn
from torch.nn import functional as F

model = nn.Linear(4, 3)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(10):
    x, y = torch.randn(32, 4), torch.randint(3, (32,))
    optimizer.zero_grad()
    scores = model(x)
    F.cross_entropy(scores, y).backward()
    optimizer.step()
```

Deliberate: `nll_loss` that only picks one column of some scores, which is a note; a mixture of
logits with softmax weights; and binary targets a little outside [0, 1], from noise.
"""

from __future__ import annotations

from collections.abc import Iterator

from gradproof.analysis.claims import EVERYTHING, Claim, Damage, Traits
from gradproof.analysis.facts import Analysis
from gradproof.analysis.places import also, at, inside_library
from gradproof.checks.learning.records import LossLine, LossLines, Misuse
from gradproof.report.learning import number

TRAITS = Traits(order=25, needs_operations=False)

_SQUASHING = ("softmax", "sigmoid", "relu")
# The message, and the fix.
_WORDS = {
    Misuse.SQUASHED_LOGITS: (
        "{function} wants logits, and is given {given}",
        "give it the raw output of the last layer: it applies {inner} itself",
    ),
    Misuse.NOT_LOG_PROBABILITIES: (
        "{function} wants log-probabilities, and is given {given}",
        "apply log_softmax to the raw output of the last layer first",
    ),
    Misuse.WRONG_AXIS: (
        "the softmax before {function} runs along another axis than the classes",
        "take it along the axis that has the {classes} classes",
    ),
    Misuse.TARGET_AXIS: (
        "{function} takes axis 1 for the classes, and the targets have them last",
        "move the classes to axis 1 in both arguments, or flatten both to [N, classes]",
    ),
    Misuse.TARGET_NOT_PROBABILITIES: (
        "{function} wants targets from 0 to 1, and is given {targets}",
        "give it probabilities: 0 and 1 for labels, or a softmax and not its logarithm",
    ),
    Misuse.TARGET_NOT_LOGS: (
        "with log_target=True, kl_div wants log-probabilities as targets, and is given {targets}",
        "drop log_target=True",
    ),
    Misuse.OUT_OF_REACH: (
        "the output of {producer} can't reach targets {targets}",
        "drop the {producer} from the output, or scale the targets into its range",
    ),
    Misuse.ALL_IGNORED: (
        "every label is ignore_index, so {function} has nothing to train on",
        "check what masks the labels, and that truncation leaves some of them",
    ),
}


def find(analysis: Analysis) -> Iterator[Claim]:
    seen = set()  # one layer's output may go into several losses
    for line in analysis.trace.run_records[LossLines].values():
        for misuse, times in line.misuses.items():
            if times == line.calls or (misuse is Misuse.OUT_OF_REACH and 2 * times > line.calls):
                if (misuse, line.source) not in seen:
                    seen.add((misuse, line.source))
                    yield _claim(analysis, line, misuse)


def _claim(analysis: Analysis, line: LossLine, misuse: Misuse) -> Claim:
    numbers = line.numbers
    low, high = (number(numbers.get(f"target_{end}")) for end in ("low", "high"))
    is_positive = numbers.get("low", -1) >= 0
    given = f"the output of {line.producer}" if line.producer in _SQUASHING else "raw scores"
    words = {
        "function": line.function,
        "producer": line.producer,
        "classes": line.classes,
        "targets": f"from {low} to {high}",
        "given": "probabilities" if is_positive and numbers["sum_gap"] < 0.02 else given,
        "inner": "sigmoid" if line.function.startswith("binary") else "log_softmax",
    }
    message, fix = (text.format(**words) for text in _WORDS[misuse])
    is_before = misuse in (Misuse.SQUASHED_LOGITS, Misuse.WRONG_AXIS, Misuse.OUT_OF_REACH)
    site = line.produced_at if is_before and line.produced_at else line.site
    claim = Claim(
        _damage(analysis, line, misuse),
        at(site),
        message,
        "computes the loss" if site is line.site else "its result goes into the loss",
        fix,
        in_library=site.third_party and line.site.third_party,
        related=inside_library(site)
        + also("the loss is computed", line.site if site is not line.site else None),
        step=line.step,
    )
    if misuse is Misuse.ALL_IGNORED:
        claim.explains = EVERYTHING if claim.damage is Damage.SEVERE else 0
    elif misuse is Misuse.NOT_LOG_PROBABILITIES and claim.severity != "note":
        claim.explains = line.leaves  # such a loss has no lower bound
    elif misuse is Misuse.OUT_OF_REACH:
        claim.excuse = "a target beyond the range drives the output to its limit"
    return claim


def _damage(analysis: Analysis, line: LossLine, misuse: Misuse) -> Damage:
    if misuse is Misuse.ALL_IGNORED:  # one task of several may have no labels for a while
        is_only = len(analysis.trace.run_records[LossLines]) == 1
        is_stuck = line.leaves & analysis.never_nonzero or line.leaves & analysis.trace.spoiled
        return Damage.SEVERE if is_only and is_stuck else Damage.NONE
    if misuse is Misuse.NOT_LOG_PROBABILITIES and line.function == "nll_loss":
        return Damage.LIKELY if line.is_reduced and line.is_whole_loss else Damage.NONE
    return Damage.PARTIAL if misuse is Misuse.OUT_OF_REACH else Damage.LIKELY
