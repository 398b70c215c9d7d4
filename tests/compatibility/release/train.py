"""A script with two faults: the encoder is cut off, and the loss broadcasts."""

import sys

import torch
from torch import nn

torch.manual_seed(0)
encoder, head = nn.Linear(4, 8), nn.Linear(8, 1)
optimizer = torch.optim.SGD([*encoder.parameters(), *head.parameters()], lr=0.1)
if "crash" in sys.argv:
    raise ValueError("no data")
for _ in range(0 if "idle" in sys.argv else 4):
    x, y = torch.randn(16, 4), torch.randn(16)
    features = encoder(x).data
    loss = (head(features) - y).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
