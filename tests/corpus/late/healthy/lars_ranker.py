"""Train a pairwise ranker with a small layer-wise adaptive optimizer."""
import torch
from torch import nn

torch.manual_seed(3)


class Lars(torch.optim.Optimizer):
    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in group["params"]:
                trust = p.norm() / (p.grad.norm() + 1e-9)
                p.sub_(group["lr"] * trust * p.grad)


taste = torch.randn(12)
scorer = nn.Sequential(nn.Linear(12, 24), nn.Tanh(), nn.Linear(24, 1, bias=False))
optimizer = Lars(scorer.parameters(), lr=0.02)
for step in range(1, 221):
    a, b = torch.randn(2, 24, 12)
    preference = ((a - b) @ taste).sign()
    margin = (scorer(a) - scorer(b)).squeeze(1) * preference
    loss = (0.1 - margin).relu().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if step % 55 == 0:
        print(f"step {step} loss {loss.item():.4f} accuracy {(margin > 0).float().mean():.2f}")
