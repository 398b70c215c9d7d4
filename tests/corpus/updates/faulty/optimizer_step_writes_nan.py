"""Every gradient is finite, but step() divides a zero gradient by its norm and writes NaN into a weight."""

import torch
from torch import nn


class NormalisedSGD(torch.optim.Optimizer):
    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in group["params"]:
                p -= group["lr"] * p.grad / p.grad.norm()  # fault: non-finite


torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 2, bias=False), nn.Linear(2, 4, bias=False))
nn.init.zeros_(model[1].weight)
opt = NormalisedSGD(model.parameters(), lr=0.05)
for step in range(12):
    x = torch.randn(16, 8)
    loss = nn.functional.mse_loss(model(x), x[:, :4])
    opt.zero_grad()
    loss.backward()
    opt.step()  # fault: non-finite
