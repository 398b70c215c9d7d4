"""A small training loop to put a few lines into, and what gradproof says about it."""

import textwrap

import pytest
import scripts

_SCRIPT = """\
import math, sys, numpy as np, torch, torch.nn.functional as F
from torch import nn
sys.path.append("site-packages")
torch.manual_seed(0)
body, head = nn.Linear(4, 4), nn.Linear(4, 1)
model = nn.Sequential(body, nn.Tanh(), head)
{before}
optimizer = {optimizer}
for step in range({steps}):
    x, y = torch.randn(8, 4), torch.randn(8, 1)
{forward}
{update}
"""
UPDATE = "optimizer.zero_grad()\nloss.backward()\noptimizer.step()"


def script(
    forward="loss = F.mse_loss(model(x), y)",
    before="",
    update=UPDATE,
    optimizer="torch.optim.SGD(model.parameters(), lr=0.05)",
    steps=12,
):
    forward, update = (textwrap.indent(_trimmed(part), "    ") for part in (forward, update))
    return _SCRIPT.format(
        before=_trimmed(before), optimizer=optimizer, steps=steps, forward=forward, update=update
    )


def check(*parts, options=(), **named):
    """Expect the findings that `# fault: RULE` marks and no other, and return the report."""
    report, marks = scripts.run_text(script(*parts, **named), *options)
    expected = "located" if marks else "clean"
    said = scripts.describe(report) + (report.get("script_error") or "")
    assert scripts.outcome(report, marks) == expected, said
    return report


def _trimmed(text):
    return textwrap.dedent(text).strip("\n")


def first_is_quick(*cases):
    return [cases[0], *(pytest.param(case, marks=pytest.mark.slow) for case in cases[1:])]
