"""Embedding with max_norm rescales its weight in place, after a product has saved it."""

import torch
from torch import nn

torch.manual_seed(0)
table = nn.Embedding(10, 8, max_norm=1.0)
model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 1))
x = torch.randn(32, 8)
y = x[:, :1] - x[:, 1:2]
optimizer = torch.optim.SGD([*model.parameters(), table.weight], lr=0.05)
for step in range(14):
    optimizer.zero_grad()
    scores = (x * model(x)) @ table.weight.T
    rows = table(torch.arange(4))  # fault: inplace-overwrite
    loss = scores.square().mean() + rows.square().mean()
    loss.backward()
    optimizer.step()
print("loss", round(loss.item(), 5), "first layer", round(model[0].weight.abs().sum().item(), 5))
