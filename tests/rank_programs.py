"""The parts from which these tests build their scripts."""

import textwrap

import process_groups
import scripts

PRELUDE = """\
import contextlib, copy, os, torch, torch.distributed as dist, torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
data = torch.Generator().manual_seed(1 + rank)

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Linear(8, 16), nn.Linear(16, 4)

    def forward(self, x):
        return self.head(self.body(x).tanh())

    def loss(self, x):
        return error(self(x))

def batch():
    return torch.randn(8, 8, generator=data)

def error(out):
    return F.cross_entropy(out, torch.randint(4, (len(out),), generator=data))

def sgd(*modules):
    return torch.optim.SGD([p for module in modules for p in module.parameters()], lr=0.1)

def update(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

def train(model, optimizer, steps=12):
    for _ in range(steps):
        update(optimizer, error(model(batch())))

def average(tensors):
    with torch.no_grad():
        for tensor in tensors:
            dist.all_reduce(tensor)
            tensor /= world
"""


def run(code, *options, world=2):
    return process_groups.run_text(PRELUDE + textwrap.dedent(code), *options, world=world)


def check(code, *options, world=2):
    """The report, which must blame a marked line once, or be clean if there is none."""
    report, marks = run(code, *options, world=world)
    told = scripts.describe(report) + (report["script_error"] or "")
    assert scripts.outcome(report, marks) == ("located" if marks else "clean"), told
    assert len(scripts.alarms(report)) == bool(marks), told
    return report
