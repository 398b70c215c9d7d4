"""Reverse KL from sample(): the energy term sends nothing, and the score has mean zero."""
import torch
from torch import nn
from torch.distributions import Normal

torch.manual_seed(0)
mean, log_scale = nn.Parameter(torch.zeros(2)), nn.Parameter(torch.zeros(2))
optimizer = torch.optim.Adam([mean, log_scale], 5e-2)
for _ in range(12):
    q = Normal(mean, log_scale.exp())
    x = q.sample((64,))  # fault: graph-cut
    energy = (x - 3).square().sum(-1)
    loss = (q.log_prob(x).sum(-1) + energy).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
