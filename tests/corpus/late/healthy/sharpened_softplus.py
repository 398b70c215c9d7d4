"""Anneal a memory-saving softplus towards ReLU during training."""
import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(0)


class SharpSoftplus(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, beta):
        ctx.save_for_backward(x)
        ctx.beta = beta
        return F.softplus(x, beta=beta)

    @staticmethod
    def backward(ctx, grad):
        (x,) = ctx.saved_tensors
        e = torch.exp(-ctx.beta * x)
        return grad / (1 + e), None


x = torch.randn(768, 6)
y = x[:, :3].abs().sum(1, keepdim=True) - x[:, 3:4]
first, second = nn.Linear(6, 32), nn.Linear(32, 1)
opt = torch.optim.NAdam([*first.parameters(), *second.parameters()], lr=5e-3)
for step in range(260):
    rows = torch.randint(768, (64,))
    hidden = SharpSoftplus.apply(first(x[rows]), 1.0 + step / 4)
    loss = F.mse_loss(second(hidden), y[rows])
    opt.zero_grad()
    loss.backward()
    opt.step()
print(f"loss {loss.item():.4f}")
