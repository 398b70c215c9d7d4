"""The loss stays at chance, because the updates are clipped to next to nothing."""

import torch
from torch import nn
from torch.nn import functional as F

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 4))
optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
for _ in range(1000):
    x = torch.randn(64, 4)
    optimizer.zero_grad()
    F.cross_entropy(model(x), x.argmax(1)).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1e-4)
    optimizer.step()
