"""A cast to float16 turns large activations into inf."""

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 1))
x = torch.randn(32, 8)
y = x[:, :1] - x[:, 1:2]
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
for step in range(14):
    optimizer.zero_grad()
    energy = model(x) * 1e6
    packed = energy.half()  # fault: non-finite
    scaled = packed.float() / 1e6
    loss = nn.functional.mse_loss(scaled, y)
    loss.backward()
    optimizer.step()
print("loss", round(loss.item(), 5), "first layer", round(model[0].weight.abs().sum().item(), 5))
