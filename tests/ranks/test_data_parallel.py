"""nn.DataParallel hands zeros to the weights that have no gradient. They must hide nothing."""

import pytest
import scripts

SCRIPT = """\
import torch
from torch import nn
from torch.nn.parallel import _functions

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Linear(8, 8)
        self.middle = nn.Linear(8, 8)  {unused}
        self.head = nn.Linear(8, 1)

    def forward(self, x):
        x = self.body(x).tanh()
        {line}
        return self.head(x)

torch.manual_seed(0)
model = Net()
if torch.cuda.device_count() > 1:
    run = nn.DataParallel(model.cuda())
else:  # PyTorch's own replication, with copies on the CPU in place of those on two devices
    copy = lambda ctx, devices, *weights: tuple(w.clone() for _ in devices for w in weights)
    add = lambda ctx, *g: (None, *map(torch.add, g[: len(g) // 2], g[len(g) // 2 :]))
    _functions.Broadcast.forward, _functions.Broadcast.backward = map(staticmethod, (copy, add))

    def run(x):
        replicas = nn.parallel.replicate(model, [0, 1])
        return torch.cat([replica(half) for replica, half in zip(replicas, x.chunk(2))])

optimizer = torch.optim.AdamW(model.parameters())
for _ in range(12):
    optimizer.zero_grad()
    run(torch.randn(16, 8)).square().mean().backward()
    optimizer.step()
"""
CASES = {
    "correct": ("x = self.middle(x)", ""),
    "detached": ("x = self.middle(x.detach())  # fault: graph-cut", ""),
    "under no_grad": ("with torch.no_grad(): x = self.middle(x)  # fault: graph-cut", ""),
    "never called": ("pass", "# fault: unused-parameter"),
}


@pytest.mark.parametrize("name", CASES)
def test_the_verdict(name):
    line, unused = CASES[name]
    report, marks = scripts.run_text(SCRIPT.format(line=line, unused=unused))
    told = scripts.describe(report) + (report["script_error"] or "")
    assert scripts.outcome(report, marks) == ("located" if marks else "clean"), told
