"""Train a regressor with a Swish activation that saves only its input for backward."""
import torch
from torch import nn

torch.manual_seed(48)


class Swish(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * torch.sigmoid(x)

    @staticmethod
    def backward(ctx, grad_output):
        (x,) = ctx.saved_tensors
        s = torch.sigmoid(x)
        return grad_output * s * (1 - x * (1 - s))  # fault: any


hidden, out = nn.Linear(4, 32), nn.Linear(32, 1)
optimizer = torch.optim.SGD([*hidden.parameters(), *out.parameters()], lr=0.05, momentum=0.8)
for step in range(1, 25):
    x = torch.randn(64, 4)
    y = x[:, :1] * x[:, 1:2] + x[:, 2:3]
    loss = nn.functional.mse_loss(out(Swish.apply(hidden(x))), y)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if step % 8 == 0:
        print(f"step {step} loss {loss.item():.4f}")
