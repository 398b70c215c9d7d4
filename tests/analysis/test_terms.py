"""Which terms a report lists, and what it says that each reaches."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import gradproof
from gradproof.report.terms import code


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.left, self.right = (nn.Linear(4, 4) for _ in range(3))
        self.log_var = nn.Parameter(torch.zeros(()))

    def forward(self, x):
        hidden = self.body(x).tanh()
        return self.left(hidden), self.right(hidden)


def listed(report):
    return [(code(term), " ".join(term.modules)) for term in report.terms]


def terms_of(loss_of, scaler=None):
    torch.manual_seed(0)
    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    scaler = scaler or torch.amp.GradScaler("cpu", enabled=False)
    with gradproof.watch() as watched:
        for _ in range(2):
            optimizer.zero_grad()
            scaler.scale(loss_of(model, *model(torch.randn(8, 4))) / 2).backward()
            scaler.step(optimizer)
            scaler.update()
    assert watched.report.internal_error is None
    return listed(watched.report)


def size(x):
    return x.square().mean()


def in_a_loop(model, a, b):
    total = 0
    for row in a:
        total += row.var()
    return total + b.std()


def with_a_tally(model, a, b):
    use = torch.zeros(4)
    for rows in b.chunk(2):
        use = use + rows.softmax(1).sum(0)
    balance = (use * torch.rand(4)).sum()
    return a.var() + 0.01 * balance


def from_a_table(model, a, b):
    losses = {"a": a.var(), "b": b.std()}
    return sum(0.5 * loss for loss in losses.values())


def from_a_zero(model, a, b):
    total = torch.zeros((), requires_grad=True)
    return total + a.var() + b.std()


LEFT, RIGHT = "body left", "body right"
PLAIN = [("a.var()", LEFT), ("b.std()", RIGHT)]
CASES = {
    "weighted": (
        lambda m, a, b: a.var() - 0.1 * b.std(),
        [("a.var()", LEFT), ("0.1 * b.std()", RIGHT)],
    ),
    "loop": (in_a_loop, [("row.var()", LEFT), ("b.std()", RIGHT)]),
    "tally": (with_a_tally, [("a.var()", LEFT), ("0.01 * balance", RIGHT)]),
    "table": (from_a_table, PLAIN),
    "zero": (from_a_zero, PLAIN),
    "stacked": (lambda m, a, b: (torch.stack([a.var(), b.std()]) * torch.ones(2)).sum(), PLAIN),
    "one helper twice": (
        lambda m, a, b: size(a) + size(b),
        [("size(a)", LEFT), ("size(b)", RIGHT)],
    ),
    "for each example": (
        lambda m, a, b: (a.exp().sum(1) + 2 * b.exp().mean(1)).mean(),
        [("a.exp().sum(1)", LEFT), ("2 * b.exp().mean(1)", RIGHT)],
    ),
    "detached": (
        lambda m, a, b: a.var() + b.std().detach(),
        [("a.var()", LEFT), ("b.std().detach()", "")],
    ),
    "a number": (
        lambda m, a, b: b.std().item() + a.var(),
        [("a.var()", LEFT), ("b.std().item()", "")],
    ),
    "learnt weight": (
        lambda m, a, b: a.var() / m.log_var.exp() + m.log_var,
        [("a.var() / m.log_var.exp()", "log_var body left"), ("m.log_var", "log_var")],
    ),
    "one loss": (lambda m, a, b: F.mse_loss(a, b), []),
    "a sum inside one loss": (lambda m, a, b: -0.5 * (1 + a - b**2 - a.exp()).sum(), []),
    "a sum under a root": (lambda m, a, b: (a.var() + b.std()).sqrt(), []),
    "a sum under a number": (lambda m, a, b: 1 / (a.var() + b.std()), []),
    "one loss in a loop": (lambda m, a, b: sum(row.var() for row in a[:2]), []),
    "a distribution": (
        lambda m, a, b: torch.distributions.Normal(a.sum(), 1).log_prob(b.sum()),
        [],
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_terms_are_the_losses_that_were_added_up(name):
    loss_of, expected = CASES[name]
    assert [(text, set(m.split())) for text, m in terms_of(loss_of)] == [
        (text, set(modules.split())) for text, modules in expected
    ]


def test_a_scaler_is_no_part_of_a_term():
    assert terms_of(lambda m, a, b: a.var() + b.std(), torch.amp.GradScaler("cpu")) == PLAIN
    assert terms_of(lambda m, a, b: a.var(), torch.amp.GradScaler("cpu")) == []


def test_a_generators_loss_does_not_train_the_critic():
    nets = nn.ModuleDict({"nan_source": nn.Linear(4, 4), "critic": nn.Linear(4, 1)})
    nan_source, critic = (torch.optim.SGD(net.parameters(), lr=0.01) for net in nets.values())
    with gradproof.watch() as watched:
        for _ in range(2):
            real, fake = torch.randn(8, 4), nets.nan_source(torch.randn(8, 4))
            critic.zero_grad()
            nets.critic(real).exp().mean().backward()
            nets.critic(fake.detach()).var().backward()
            critic.step()
            nan_source.zero_grad()
            (-nets.critic(fake).mean()).backward()
            nan_source.step()
    assert listed(watched.report) == [
        ("nets.critic(real).exp().mean()", "critic"),
        ("nets.critic(fake.detach()).var()", "critic"),
        ("-nets.critic(fake).mean()", "nan_source"),
    ]


def test_nor_does_it_when_it_is_cut_off_from_the_generator():
    nets = nn.ModuleDict({"nan_source": nn.Linear(4, 4), "critic": nn.Linear(4, 1)})
    nan_source, critic = (torch.optim.SGD(net.parameters(), lr=0.01) for net in nets.values())
    with gradproof.watch() as watched:
        for _ in range(2):
            fake = nets.nan_source(torch.randn(8, 4)).detach()
            critic.zero_grad()
            nets.critic(fake).var().backward()
            critic.step()
            (-nets.critic(fake).mean()).backward()
            nan_source.step()
    assert [modules for _, modules in listed(watched.report)] == ["critic", ""]


def test_one_loss_is_one_term_from_whichever_line_it_is_backpropagated():
    model = nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with gradproof.watch() as watched:
        for index in range(4):
            loss = model(torch.randn(8, 4)).var()
            if index % 2:
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
            else:
                (loss / 2).backward()
    assert watched.report.terms == []
