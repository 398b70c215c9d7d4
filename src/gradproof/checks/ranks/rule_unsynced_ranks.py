"""The ranks of a data-parallel run hold different weights.

Each then trains a model of its own on a part of the data, the loss falls all the same, and the
checkpoint is rank 0's. `gradproof run` compares small digests of every rank's weights and
gradients, and names what drove them apart: a forward pass that goes round DistributedDataParallel,
`no_sync` on the batch that steps, a second backward pass, a parameter that was added, unfrozen or
cast after wrapping, unequal starting weights, or unequal learning rates.
[Several ranks](ranks.md) has the method.

Bad:

```python
import torch

torch.distributed.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 2))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
torch.manual_seed(torch.distributed.get_rank())
for _ in range(3):
    out = model.module(torch.randn(8, 4))  # <- here
    optimizer.zero_grad()
    out.square().mean().backward()
    optimizer.step()
```

Fixed:

```python
import torch

torch.distributed.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 2))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
torch.manual_seed(torch.distributed.get_rank())
for _ in range(3):
    out = model(torch.randn(8, 4))
    optimizer.zero_grad()
    out.square().mean().backward()
    optimizer.step()
```

Deliberate, and at most a note: shards, pipeline stages, experts, weights that are averaged now and
then, and independent runs. A parameter outside every wrapper is a note too, because a forgotten one
looks exactly like a rank's private head.
"""

from __future__ import annotations

from collections.abc import Iterator

from gradproof.analysis.claims import Claim, parameters_that
from gradproof.analysis.facts import Analysis
from gradproof.analysis.places import also
from gradproof.checks.ranks.blame import Blame, blames
from gradproof.checks.ranks.drift import History
from gradproof.report import Finding, wording

_BROADCAST = "dist.broadcast(p.detach(), src=0)"
_UNLESS_MEANT = "nothing, if each rank is meant to have its own; otherwise "

# What the line does, and the fix.
_CAUSES = {
    "bypass": (
        "does not go through DistributedDataParallel, so no gradient is averaged",
        "call the wrapper itself, and move what another method computes into forward",
    ),
    "no-sync": (
        "averaging is off for the last backward pass before the step",
        "keep the last batch before each step, forward and backward, out of no_sync",
    ),
    "paused": (
        "averaging is off for whole steps",
        "nothing, if the weights are averaged later; otherwise keep the last batch before each "
        "step out of no_sync",
    ),
    "second-backward": (
        "is not averaged: the wrapper averages only the first backward pass after its forward",
        "add the losses and call backward once, or run each forward just before its backward",
    ),
    "no-backward": (
        "applies gradients that did not come from backward(), and so were not averaged",
        "call backward(), or all_reduce what autograd.grad returns and divide by the world size",
    ),
    "unarmed": (
        "no forward pass for this step was seen to go through DistributedDataParallel",
        "call the wrapper itself, once before each backward pass",
    ),
    "unwrapped": (
        "DistributedDataParallel averages only what was trainable when it was made",
        "add or unfreeze the parameters before wrapping, or wrap the module again afterwards",
    ),
    "cast": (
        "drops the hooks by which DistributedDataParallel averages",
        "cast or move the model before wrapping it",
    ),
    "own-hook": (
        "its communication hook leaves each rank a gradient of its own",
        _UNLESS_MEANT + "average the bucket in the hook",
    ),
    "gradients": (
        "the ranks have other gradients here, though backward has averaged them",
        "whatever changes a gradient after backward (noise, a scale, a mask) must be the same on "
        "every rank; clip what is averaged apart from what is not",
    ),
    "start": (
        "gives each rank other starting weights, which equal gradients never bring together",
        f"set the weights before wrapping, or copy rank 0's to all: {_BROADCAST}",
    ),
    "written": (
        "changes the weights, and not alike on every rank",
        f"do the same on every rank, or copy rank 0's weights afterwards: {_BROADCAST}",
    ),
    "rates": (
        "has another learning rate on each rank",
        "step the scheduler on every rank, and all_reduce any metric that it follows",
    ),
    "state": (
        "leaves other weights on each rank, from equal weights and gradients",
        "make the same steps on every rank, and load the same weights and optimizer state on all",
    ),
    "reduced": (
        "what it sums does not reach the step, which has other gradients on each rank",
        "all_reduce each .grad itself, and wait for the result, before the step",
    ),
    "outside": (
        "nothing averages their gradients, though it does those of other parameters",
        _UNLESS_MEANT + "put them inside the module that is wrapped",
    ),
    "separate": (
        "the ranks start from the same weights, and nothing has averaged them since",
        _UNLESS_MEANT + "wrap the model in DistributedDataParallel",
    ),
}


def find(analysis: Analysis) -> Iterator[Claim]:
    """One process can't tell. The command calls `compare` once it has heard from the ranks."""
    return iter(())


def compare(histories: list[History]) -> list[Finding]:
    by_line: dict[tuple[str, object], list[tuple[Blame, History]]] = {}
    for blame, history in blames(histories):
        # Layers that are made on many lines, and go wrong together, have one cause.
        line = None if blame.cause in ("start", "outside") else blame.location
        by_line.setdefault((blame.cause, line), []).append((blame, history))
    return [_finding(alike) for alike in by_line.values()]


def _finding(alike: list[tuple[Blame, History]]) -> Finding:
    blame, history = min(alike, key=lambda pair: pair[0].step)
    label, fix = _CAUSES[blame.cause]
    related = [each for g in history.groups[:1] for each in also("it is wrapped", g.location)]
    others = dict.fromkeys(other.location for other, _ in alike)
    related += [each for line in list(others)[:4] for each in also("so it is for others", line)]
    return Finding(
        "unsynced-ranks",
        blame.severity,
        f"{parameters_that((1 << len(alike)) - 1, 'differ')} from rank to rank",
        fix,
        blame.location,
        [each.weight.name for _, each in alike],
        [each for each in related if each.location != blame.location],
        label,
        _details(blame, history),
        step=blame.step,
    )


def _details(blame: Blame, history: History) -> list[str]:
    last, ranks = history.moments[-1], [copy.replica.rank for copy in history.copies]
    pairs = zip(ranks, last.readings, strict=True)
    odd = [str(rank) for rank, reading in pairs if reading.digest != last.readings[0].digest]
    details = [
        f"before step {last.step}, {history.weight.name} on rank {wording.some(odd, 4)} "
        f"is not that of rank {ranks[0]}"
    ]
    if blame.cause == "rates":
        samples = next(moment.samples for moment in history.moments if moment.step == blame.step)
        rates = dict.fromkeys(", ".join(f"{rate:g}" for rate in sample.rates) for sample in samples)
        details.append(f"the rates are {' against '.join(list(rates)[:2])}")
    return details
