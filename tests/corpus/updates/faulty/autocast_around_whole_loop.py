"""Autocast caches the cast weights until it is left, so the forward pass never sees an update."""

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 1))
x = torch.randn(32, 8)
y = x[:, :1] - x[:, 1:2]
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
with torch.autocast("cpu", dtype=torch.bfloat16):  # fault: no-update
    for step in range(14):
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(x), y)  # fault: no-update
        loss.backward()
        optimizer.step()  # fault: no-update
        if step in (0, 13):
            print(step, loss.item())
