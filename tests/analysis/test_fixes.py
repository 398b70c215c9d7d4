"""Each kind of mechanical fix, once applied, makes the script clean."""

import pytest
import scripts

SCRIPT = """\
import math, torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
torch.manual_seed(0)
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(3, 3), nn.Linear(3, 1)
        self.scale = nn.Parameter(torch.ones(()))
        self.more = {more}
    def forward(self, x):
        h = self.first(x) * self.scale
        for layer in self.more.values() if hasattr(self.more, "values") else self.more:
            h = layer(h)
        extra = 0
        {line}
        return self.last(h).square().mean() + extra
model = Net()
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for _ in range(3):
    optimizer.zero_grad()
    model(torch.randn(5, 3, requires_grad=True)).backward()
    optimizer.step()
"""

LINES = {
    "extra = torch.tensor([h.mean(), h.var()]).sum()": "torch.stack([h.mean(), h.var()])",
    "extra = torch.tensor([[h[0, 0], h[1, 0]]]).sum()": "torch.stack([torch.stack([h[0, 0], ",
    "extra = torch.FloatTensor([row.var() for row in h]).sum()": "torch.stack([row.var() for",
    "extra = torch.tensor([h.max().item(), h.var().item()]).sum()": "stack([h.max(), h.var()])",
    "parts = [h.mean(), h.var()]; extra = torch.tensor(parts).sum()": "torch.stack(parts)",
    "größe = 2; extra = größe * h.var().item()": "größe * h.var()\n",
    "extra = 2 * float(h.var() + 1)": "2 * (h.var() + 1)",
    "h = h.detach()": "extra = 0\n        return",
    "h = 2 * h.detach().data": "h = 2 * h\n",
    "h = (h + 1).data * 2": "h = (h + 1) * 2",
    "h = h * math.exp(self.scale)": "torch.exp(self.scale)",
    "h = torch.distributions.Normal(h, 1.0).sample()": "Normal(h, 1.0).rsample()",
    "h = h.tanh(); h *= 1 + x": "h = h * (1 + x)",
    "h = nn.functional.relu(h.tanh(), inplace=True)": "inplace=False",
    "extra = torch.autograd.grad(h.sum(), x, retain_graph=True)[0].norm()": "create_graph=True)",
    "extra = torch.autograd.grad(h.sum(), x, None, True, create_graph=False)[0].norm()": "=True)",
    "keep = x > 0; h = h * keep; keep &= x < 1; h = h * keep": "keep = keep & (x < 1)",
    "h = checkpoint(self.first, x.detach(), use_reentrant=True) * self.scale": "reentrant=False",
    "h = checkpoint(F.dropout, h, use_reentrant=False, preserve_rng_state=False)": "state=True",
}
CONTAINERS = {
    "[nn.Linear(3, 3) for _ in range(2)]": "nn.ModuleList([nn.Linear",
    "[\n            nn.Linear(3, 3),\n            nn.Linear(3, 3),\n        ]": "nn.ModuleList([\n",
    "{'a': nn.Linear(3, 3)}": "nn.ModuleDict({'a'",
}
GAINS = {
    "torch.ones(3, requires_grad=True)": "nn.Parameter(torch.ones(3, requires_grad=True))",
    "nn.Parameter(2 * torch.ones(3)).to(torch.double)": "((2 * torch.ones(3)).to(torch.double))",
}
CASES = [(SCRIPT.format(more="()", line=line), fixed) for line, fixed in LINES.items()]
CASES += [(SCRIPT.format(more=more, line="pass"), fixed) for more, fixed in CONTAINERS.items()]


CASES += [
    (SCRIPT.format(more=f"(); self.gain = {gain}", line="h = h * self.gain.float()"), fixed)
    for gain, fixed in GAINS.items()
]


def applied(text, edit):
    where, lines = edit["location"], text.split("\n")
    before = "\n".join(
        [*lines[: where["line"] - 1], lines[where["line"] - 1][: where["column"] - 1]]
    )
    rest = [lines[where["end_line"] - 1][where["end_column"] - 1 :], *lines[where["end_line"] :]]
    return before + edit["replacement"] + "\n".join(rest)


@pytest.mark.parametrize(("text", "expected"), CASES, ids=[*LINES, *CONTAINERS, *GAINS])
def test_the_edit_makes_the_script_clean(text, expected):
    report, _ = scripts.run_text(text)
    (finding,) = scripts.alarms(report)
    (edit,) = finding["edits"]
    fixed = applied(text, edit)
    assert expected in fixed
    assert edit["unsafe"] == (fixed.count(".detach()") < text.count(".detach()"))
    report, _ = scripts.run_text(fixed)
    assert report["status"] == "clean", scripts.describe(report)


@pytest.mark.parametrize(
    "line",
    [
        "extra = torch.tensor([h.var(), 0.0]).sum()",
        "parts = [row.var().item() for row in h]; extra = torch.tensor(parts).sum()",
        "extra = math.sqrt(h.var().item())",
        "h = torch.autograd.Variable(h.data)",
        "half = 0.5; extra = torch.tensor([h.var(), h.mean(), half]).sum()",
        "extra = torch.tensor([h.var(), h[0, :1]]).sum()",
        "extra = torch.tensor([h.var(), h.mean()], dtype=torch.float64).sum()",
        "h = torch.distributions.VonMises(h, 1.0).sample()",
        "h = h.tanh(); part = h[:, :2]; part += 1; print(part)",
        "extra = torch.zeros(()); extra.data += h.var().data",
    ],
)
def test_no_edit_is_offered_that_would_not_work(line):
    report, _ = scripts.run_text(SCRIPT.format(more="()", line=line))
    (finding,) = scripts.alarms(report)
    assert finding["edits"] == []


LOOP = """\
import torch
torch.manual_seed(0)
model = torch.nn.Linear(3, 1)
{}
for _ in range(4):
    loss = model(torch.randn(5, 3)).square().mean()
    {}
"""
CLEAR, BACK, STEP = "optimizer.zero_grad()  # ä", "loss.backward()  # b", "optimizer.step()  # c"
CLIP = "torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)"
BY_HAND = "with torch.no_grad():\n        for p in model.parameters(): {}\n    model.zero_grad()"


@pytest.mark.parametrize(
    ("lines", "fixed"),
    [
        ([BACK, STEP], [BACK, STEP, "optimizer.zero_grad()"]),
        ([BACK, CLEAR, STEP], [BACK, STEP, CLEAR]),
        ([CLEAR, STEP, BACK], [CLEAR, BACK, STEP]),
        ([CLEAR, "loss.backward", STEP], [CLEAR, "loss.backward()", STEP]),
        ([CLEAR, BACK, STEP, CLIP], [CLEAR, BACK, CLIP, STEP]),
        ([BACK, BY_HAND.format("p = p - p.grad / 9")], [BACK, BY_HAND.format("p -= p.grad / 9")]),
        ([CLEAR, BACK, STEP, f"{CLIP}; print()"], [CLEAR, BACK, STEP, f"{CLIP}; print()"]),
    ],
)
def test_statements_are_put_in_order_with_their_comments(tmp_path, lines, fixed):
    made = "optimizer = torch.optim.SGD(model.parameters(), lr=0.01)" if STEP in lines else ""
    (tmp_path / "train.py").write_text(LOOP.format(made, "\n    ".join(lines)))
    report = scripts.run_folder(tmp_path, "--fix")
    assert (tmp_path / "train.py").read_text() == LOOP.format(made, "\n    ".join(fixed))
    assert report["status"] == ("findings" if lines == fixed else "clean")
