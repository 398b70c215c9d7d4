"""Running statistics that an eval pass saved are updated by a training pass before backward."""

import torch
from torch import nn

torch.manual_seed(0)
norm = nn.BatchNorm1d(1)
model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 1))
x = torch.randn(32, 8)
y = x[:, :1] - x[:, 1:2]
optimizer = torch.optim.SGD([*model.parameters(), *norm.parameters()], lr=0.05)
for step in range(14):
    optimizer.zero_grad()
    frozen = norm.eval()(model(x))
    adapted = norm.train()(model(x) * 3)  # fault: hidden-write
    loss = (frozen - y).square().mean() + (adapted - y).square().mean()
    loss.backward()
    optimizer.step()
print("loss", round(loss.item(), 5), "first layer", round(model[0].weight.abs().sum().item(), 5))
