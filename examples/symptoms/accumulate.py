"""Accumulates over N micro-batches, and forgets to divide the loss by N."""

import sys

import torch
from torch import nn
from torch.nn import functional as F

torch.manual_seed(0)
parts = int(sys.argv[1])
model = nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 4))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for batch in torch.randn(100, 32, 4):
    optimizer.zero_grad()
    for x in batch.chunk(parts):
        loss = F.cross_entropy(model(x), x.argmax(1))
        loss.backward()
    optimizer.step()
