"""A new tensor is built from a parameter's value, so the parameter's .grad stays None."""

import torch
from torch import nn

torch.manual_seed(0)
angle, shift = nn.Parameter(torch.tensor(0.1)), nn.Parameter(torch.zeros(2))
optimizer = torch.optim.Adam([angle, shift], lr=0.1)
for _ in range(100):
    point = torch.tensor([angle.cos(), angle.sin()]) + shift
    optimizer.zero_grad()
    (point - 1).square().sum().backward()
    optimizer.step()
