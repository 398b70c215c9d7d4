"""A solver recomputes the dynamics in backward and fills missing gradients with zeros."""
import torch
from torch import nn

torch.manual_seed(0)


class Euler(torch.autograd.Function):
    @staticmethod
    def forward(ctx, func, y, *parameters):
        ctx.func, ctx.y, ctx.parameters = func, y, parameters
        return y + 0.5 * func(y)

    @staticmethod
    def backward(ctx, grad):
        with torch.enable_grad():
            y = ctx.y.detach().requires_grad_()
            grads = torch.autograd.grad(y + 0.5 * ctx.func(y), (y, *ctx.parameters), grad, materialize_grads=True)
        return None, *grads


class Dynamics(nn.Module):
    def __init__(self):
        super().__init__()
        self.net, self.damping = nn.Linear(2, 2), nn.Parameter(torch.tensor(0.1))

    def forward(self, y):
        return self.net(y) - self.damping.item() * y  # fault: graph-cut


model = Dynamics()
optimizer = torch.optim.Adam(model.parameters(), 1e-2)
for _ in range(12):
    optimizer.zero_grad()
    Euler.apply(model, torch.randn(8, 2), *model.parameters()).square().mean().backward()
    optimizer.step()
