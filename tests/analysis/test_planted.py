"""Random small models, with one fault of a random kind planted at a random line, or none."""

import random

import pytest
import scripts

# (what __init__ needs, the line in forward); `{n}` is the layer's name.
BLOCKS = [
    ("nn.Linear(6, 6)", "h = torch.tanh(self.{n}(h))"),
    ("nn.Linear(6, 6)", "h = h + F.gelu(self.{n}(h))"),
    ("nn.LayerNorm(6)", "h = self.{n}(h)"),
    ("nn.BatchNorm1d(6)", "h = self.{n}(h)"),
    ("nn.GRUCell(6, 6)", "h = self.{n}(h, h)"),
    ("nn.Linear(12, 6)", "h = self.{n}(torch.cat([h, h.sin()], 1))"),
    ("nn.Linear(6, 6)", "h = h * self.{n}(h).softmax(-1)"),
    ("nn.Conv1d(1, 1, 3, padding=1)", "h = self.{n}(h[:, None]).flatten(1)"),
]
HARMLESS = [
    "log.append(h.mean().item())",
    "log.append(h.detach().numpy().copy())",
    "h = h - h.max().detach()",
    "h = h + (h.round() - h).detach()",
    "h = h * (h.abs() > 1e-3).float()",
    "h = h[h.sum(1).argsort()]",
    "h = F.dropout(h, 0.1)",
    "h = h.clone(); h[0] = h[1]",
]
FAULTS = [
    ("graph-cut", "h = h.detach()"),
    ("graph-cut", "h = h.data"),
    ("graph-cut", "h = torch.tensor(h.tolist())"),
    ("graph-cut", "h = torch.from_numpy(np.tanh(h.detach().numpy()))"),
    ("graph-cut", "h = torch.FloatTensor(h.detach().numpy() * 2)"),
    ("graph-cut", "h = torch.autograd.Variable(h, requires_grad=True)"),
    ("graph-cut", "h = torch.distributions.Normal(h, 0.1).sample()"),
    ("graph-cut", "with torch.no_grad(): h = h.sin()"),
    ("discrete-op", "h = F.one_hot(h.argmax(1), 6).float()"),
    ("discrete-op", "h = (h > h.median()).float()"),
    ("discrete-op", "h = (9 * h).long() / 9"),
    ("zero-gradient", "h = torch.round(9 * h) / 9"),
    ("zero-gradient", "h = h.sign()"),
    ("zero-gradient", "h = h[..., None].softmax(-1)[..., 0] * torch.randn_like(h)"),
    ("non-finite", "h = torch.where(h > h.mean(), (h - h.mean()).sqrt(), h)"),
    ("non-finite", "h = h + (h - h).norm(dim=1, keepdim=True).sqrt()"),
    ("hidden-write", "h = h.tanh(); h.data.mul_(3)"),
    ("inplace-overwrite", "h = h.tanh(); h *= 3"),
    ("freed-graph", "h = self.state = h + getattr(self, 'state', 0)"),
    ("not-optimized", "h = nn.Linear(6, 6)(h)"),
    ("unused-parameter", "self.spare(h)"),
    ("wrong-backward", "h = Square.apply(h)"),
]
SCRIPT = """\
import numpy as np, torch, torch.nn.functional as F
from torch import nn
torch.manual_seed({seed})
log = []
class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x
    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0]  # fault: wrong-backward
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(4, 6), nn.Linear(6, 1)
        {layers}
    def forward(self, x):
        h = self.first(x)
        {lines}
        return self.last(h)
model = Net()
optimizer = torch.optim.{optimizer}(model.parameters(), lr=0.01)
for step in range(4):
    x, y = torch.randn(16, 4), torch.randn(16, 1)
    {training}
"""
TRAINING = [
    "optimizer.zero_grad()",
    "(model(x) - y).square().mean().backward()",
    "optimizer.step()",
]
TRAINING_FAULTS = [
    ("broadcast", 1, "(model(x) - y.flatten()).square().mean().backward()"),
    ("step-order", 2, "optimizer.zero_grad(); optimizer.step()"),
]


def build(seed, faulty):
    rng = random.Random(seed)
    layers, lines, training = [], [], list(TRAINING)
    for index, (layer, line) in enumerate(rng.choices(BLOCKS, k=rng.randint(1, 5))):
        layers.append(f"self.layer{index} = {layer}")
        lines += [line.format(n=f"layer{index}"), *rng.sample(HARMLESS, rng.randint(0, 1))]
    rule = None
    if faulty:
        faults = FAULTS + TRAINING_FAULTS
        rule, *where, line = faults[seed % len(faults)]
        if where:
            training[where[0]] = f"{line}  # fault: {rule}"
        else:
            lines.insert(rng.randint(0, len(lines)), f"{line}  # fault: {rule}")
    if rule == "unused-parameter":
        layers.append("self.spare = nn.Linear(6, 6)")
    text = SCRIPT.format(
        seed=seed,
        layers="\n        ".join(layers),
        lines="\n        ".join(lines),
        training="\n    ".join(training),
        optimizer=rng.choice(["SGD", "Adam", "AdamW", "RMSprop"]),
    )
    return text if rule == "wrong-backward" else text.replace("  # fault: wrong-backward", "")


def seeds(quick, slow):
    return [pytest.param(s, marks=[pytest.mark.slow] * (s >= quick)) for s in range(slow)]


@pytest.mark.parametrize("seed", seeds(48, 480))
def test_a_planted_fault_is_found_at_its_line(seed):
    text = build(seed, faulty=True)
    report, marks = scripts.run_text(text)
    assert scripts.outcome(report, marks) == "located", f"{scripts.describe(report)}\n{text}"


@pytest.mark.parametrize("seed", seeds(20, 200))
def test_with_nothing_planted_the_run_is_clean(seed):
    text = build(seed, faulty=False)
    report, _ = scripts.run_text(text)
    assert report["status"] == "clean", f"{scripts.describe(report)}\n{text}"
