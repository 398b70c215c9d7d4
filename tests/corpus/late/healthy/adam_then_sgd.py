"""Train a residual regressor with Adam and finish with SGD and selective weight decay."""
import torch
from torch import nn

torch.manual_seed(12)


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.inp = nn.Linear(5, 24)
        self.block = nn.Sequential(nn.LayerNorm(24), nn.Linear(24, 24), nn.GELU())
        self.out = nn.Linear(24, 1)

    def forward(self, x):
        h = self.inp(x)
        return self.out(h + self.block(h))


def finishing_optimizer(model):
    params = list(model.parameters())
    decayed = [p for p in params if p.ndim > 1]
    plain = [p for p in params if p.ndim <= 1]
    groups = [{"params": decayed, "weight_decay": 1e-3}, {"params": plain}]
    return torch.optim.SGD(groups, lr=0.01, momentum=0.9)


def fit(model, optimizer, steps):
    for _ in range(steps):
        x = torch.randn(32, 5)
        loss = nn.functional.mse_loss(model(x), x.sin().sum(1, keepdim=True) + 2)
        model.zero_grad()
        loss.backward()
        optimizer.step()
    print(f"{type(optimizer).__name__} loss {loss.item():.4f}")


net = Residual()
fit(net, torch.optim.Adam(net.parameters(), lr=3e-3), 130)
fit(net, finishing_optimizer(net), 130)
