"""Adapt a frozen projection with a low-rank update."""
import torch
from torch import nn

torch.manual_seed(34)


class LowRank(nn.Module):
    def __init__(self, base, rank):
        super().__init__()
        self.base = base.requires_grad_(False)
        self.down = nn.Parameter(torch.zeros(base.in_features, rank))  # fault: any
        self.up = nn.Parameter(torch.zeros(rank, base.out_features))  # fault: any

    def forward(self, x):
        return self.base(x) + x @ self.down @ self.up


layer = LowRank(nn.Linear(12, 12), rank=3)
x = torch.randn(128, 12)
target = layer.base(x) + 0.3 * x @ torch.randn(12, 2) @ torch.randn(2, 12)
optimizer = torch.optim.AdamW([layer.down, layer.up], lr=3e-2)

for step in range(1, 21):
    loss = nn.functional.mse_loss(layer(x), target)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if step % 10 == 0:
        print(f"step {step} loss {loss.item():.4f}")
