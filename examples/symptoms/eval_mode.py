"""The first validation leaves the model in eval mode."""

import torch
from torch import nn
from torch.nn import functional as F

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 4))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(3):
    for x in torch.randn(50, 32, 4):
        optimizer.zero_grad()
        F.cross_entropy(model(x), x.argmax(1)).backward()
        optimizer.step()
    model.eval()
    with torch.no_grad():
        x = torch.randn(256, 4)
        accuracy = (model(x).argmax(1) == x.argmax(1)).float().mean().item()
