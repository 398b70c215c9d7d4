"""A mixture of experts whose balance loss rides on the gate weights."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
balance_seen = []


class AttachLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx, gates, extra):
        return gates.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad, torch.ones(())


class Mixture(nn.Module):
    def __init__(self):
        super().__init__()
        self.router = nn.Linear(8, 4)
        self.experts = nn.ModuleList(nn.Linear(8, 1) for _ in range(4))

    def forward(self, x):
        gates = self.router(x).softmax(-1)
        balance = 4 * gates.mean(0).square().sum()
        balance_seen.append(balance.item())
        AttachLoss.apply(gates, 0.5 * balance)  # fault: dropped-loss
        return (gates * torch.cat([e(x) for e in self.experts], 1)).sum(1)


moe = Mixture()
opt = torch.optim.SGD(moe.parameters(), lr=0.1)
for step in range(20):
    x = torch.randn(32, 8) + 1
    loss = F.mse_loss(moe(x), x[:, 0] * 2)
    opt.zero_grad()
    loss.backward()
    opt.step()
