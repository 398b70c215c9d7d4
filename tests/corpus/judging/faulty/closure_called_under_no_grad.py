"""A hand-written optimizer driven through a closure."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class SignDescent(torch.optim.Optimizer):
    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()  # fault: graph-cut
    def step(self, closure):
        loss = closure()  # fault: graph-cut
        for group in self.param_groups:
            for p in group["params"]:
                p.sub_(group["lr"] * p.grad.sign())
        return loss


model = nn.Linear(8, 3)
opt = SignDescent(model.parameters(), lr=1e-2)
for step in range(20):
    x = torch.randn(32, 8)

    def closure():
        opt.zero_grad()
        loss = F.cross_entropy(model(x), x[:, :3].argmax(1))
        loss.backward()
        return loss

    opt.step(closure)
