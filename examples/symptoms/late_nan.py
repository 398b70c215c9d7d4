"""One price in batch 300 is negative, and its logarithm is NaN."""

import torch
from torch import nn
from torch.nn import functional as F

torch.manual_seed(0)
model = nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
x = torch.randn(400, 16, 4)
prices = x.sum(2, keepdim=True).exp()
prices[299, 3] = -1.0
for features, price in zip(x, prices, strict=True):
    optimizer.zero_grad()
    F.mse_loss(model(features), price.log()).backward()
    optimizer.step()
