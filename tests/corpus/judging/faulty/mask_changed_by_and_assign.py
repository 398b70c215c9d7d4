"""A mask that backward needs is narrowed with &= after its use."""

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 1))
x = torch.randn(32, 8)
y = x[:, :1] - x[:, 1:2]
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
for step in range(14):
    optimizer.zero_grad()
    keep = x[:, :1] > -1
    out = model(x).masked_fill(keep, 0.0)
    keep &= x[:, 1:2] > 0  # fault: inplace-overwrite
    loss = (out - y).square().mean() + model(x)[keep].mean()
    loss.backward()
    optimizer.step()
print("loss", round(loss.item(), 5), "first layer", round(model[0].weight.abs().sum().item(), 5))
