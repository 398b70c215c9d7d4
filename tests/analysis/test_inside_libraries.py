"""Damage inside an installed library is reported at the user's call, with the library's line."""

import re
from pathlib import Path

import loops
import pytest
import scripts

LIBRARY = """\
import numpy as np, torch, torch.nn.functional as F
from torch import nn

class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x
    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0]  # wrong_backward

def wrong_backward(h):
    return Square.apply(h).mean()
def detached(h):
    return h.detach().square().mean()  # detached
def as_number(h):
    return h.square().mean().item()  # as_number
def rebuilt(h):
    return torch.tensor(h.square().mean().item())  # rebuilt
def stacked(h):
    return torch.tensor([row.norm() for row in h]).mean()  # stacked
def through_numpy(h):
    return torch.as_tensor(np.square(h.detach().numpy()).mean())  # through_numpy
@torch.no_grad()
def without_grad(h):
    return h.square().mean()  # without_grad
def counted(h):
    return (h > 0).float().mean()  # counted
def rounded(h):
    return (9 * h).round().mean()  # rounded
def new_leaf(h):
    return h.square().mean().detach().requires_grad_()  # new_leaf
def overwritten(h):
    result = h.exp()
    result.data.mul_(3)  # overwritten
    return result.mean()
def in_place(h):
    result = h.exp()
    result *= 3  # in_place
    return result.mean()
def not_finite(h):
    return (h - h).square().sum().sqrt()  # not_finite
def all_pairs(h):
    return (h[:, :1] - torch.randn(len(h))).square().mean()  # all_pairs
def no_derivative(h):
    return torch.igamma(h.abs() + 1, torch.ones(4)).mean()  # no_derivative

class Forgetful(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer, self.own = layer, nn.Linear(4, 4)
    def forward(self, x):
        return self.own(x)

class Discarding(Forgetful):
    def forward(self, x):
        self.layer(x)  # Discarding
        return self.own(x)

class WithSpare(nn.Module):
    def __init__(self):
        super().__init__()
        self.own, self.pooler = nn.Linear(4, 4), nn.Linear(4, 4)
    def forward(self, x):
        return self.own(x), self.pooler(x)

class Quantiser(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("zero", torch.zeros((), requires_grad=True))
        self.start = torch.zeros(1, requires_grad=True)
    def forward(self, x):
        loss = torch.tensor([0.0], requires_grad=True) + self.zero + self.start
        hard = x.round().detach()
        return x + (hard - x).detach(), loss + F.mse_loss(x, hard)
"""
TERMS = {
    "wrong_backward": "wrong-backward",
    "detached": "graph-cut",
    "as_number": "graph-cut",
    "rebuilt": "graph-cut",
    "stacked": "graph-cut",
    "through_numpy": "graph-cut",
    "without_grad": "graph-cut",
    "new_leaf": "graph-cut",
    "counted": "discrete-op",
    "rounded": "zero-gradient",
    "overwritten": "hidden-write",
    "in_place": "inplace-overwrite",
    "not_finite": "non-finite",
    "all_pairs": "broadcast",
    "no_derivative": "autograd-error",
}


@pytest.fixture
def check(tmp_path):
    (tmp_path / "site-packages").mkdir()
    (tmp_path / "site-packages/toolbox.py").write_text(LIBRARY)
    return lambda forward, before="": loops.check(
        forward, f"sys.path.append({str(tmp_path / 'site-packages')!r})\nimport toolbox\n{before}"
    )


def marks_shown(report):
    """The comments on the library's lines that the finding refers to."""
    [finding] = scripts.alarms(report)
    places = [related["location"] for related in finding["related"]]
    lines = [where["line"] for where in places if Path(where["file"]).name == "toolbox.py"]
    return re.findall(r"# (\w+)", "\n".join(LIBRARY.splitlines()[line - 1] for line in lines))


@pytest.mark.parametrize("name", TERMS)
def test_a_damaged_term(check, name):
    report = check(f"""
        h = body(x)
        term = toolbox.{name}(h)  # fault: {TERMS[name]}
        loss = F.mse_loss(head(h), y) + 0.1 * term
    """)
    assert name in marks_shown(report)


def test_the_user_s_layer_that_a_library_never_calls(check):
    before = "mine = nn.Linear(4, 4)  # fault: unused-parameter\nmodel[0] = toolbox.Forgetful(mine)"
    check("loss = F.mse_loss(model(x), y)", before)


def test_the_user_s_layer_whose_result_a_library_drops(check):
    before = "mine = nn.Linear(4, 4)\nmodel[0] = toolbox.Discarding(mine)"
    report = check("loss = F.mse_loss(model(x), y)  # fault: unused-parameter", before)
    assert "Discarding" in marks_shown(report)


def test_a_library_s_own_spare_layer_is_no_fault(check):
    check("loss = F.mse_loss(head(model[0](x)[0]), y)", "model[0] = toolbox.WithSpare()")


def test_a_library_s_constant_zeros_that_require_a_gradient_are_no_fault(check):
    forward = "h, extra = model[1](body(x))\nloss = F.mse_loss(head(h), y) + extra.sum()"
    check(forward, "model[1] = toolbox.Quantiser()")
