"""Angles made from learned frequencies are cached. The cache is to blame; detaching would stop the learning."""

import torch
from torch import nn


class Waves(nn.Module):
    def __init__(self):
        super().__init__()
        self.freqs = nn.Parameter(torch.rand(8))
        self.cache = {}

    def angles(self, n):
        if n in self.cache:  # fault: freed-graph
            return self.cache[n]  # fault: freed-graph
        angles = torch.outer(torch.arange(float(n)), self.freqs)
        self.cache[n] = angles  # fault: freed-graph
        return angles

    def forward(self, x):
        return x * self.angles(x.shape[1]).cos()


torch.manual_seed(0)
model = nn.Sequential(Waves(), nn.Linear(8, 1))
opt = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(12):
    x = torch.randn(4, 6, 8)
    loss = (model(x) - x[..., :1]).square().mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
