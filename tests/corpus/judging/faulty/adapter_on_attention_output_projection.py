"""Low-rank adapters on the linear layers of a frozen attention block."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class Adapted(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base = base
        self.down = nn.Parameter(torch.randn(2, base.in_features) * 0.3)  # fault: unused-parameter
        self.up = nn.Parameter(torch.zeros(base.out_features, 2))  # fault: unused-parameter

    weight = property(lambda self: self.base.weight)  # fault: unused-parameter
    bias = property(lambda self: self.base.bias)

    def forward(self, x):
        return self.base(x) + x @ self.down.T @ self.up.T


attention = nn.MultiheadAttention(8, 2, batch_first=True).requires_grad_(False)
attention.out_proj = Adapted(attention.out_proj)  # fault: unused-parameter
head = Adapted(nn.Linear(8, 3).requires_grad_(False))
trainable = [p for m in (attention, head) for p in m.parameters() if p.requires_grad]
opt = torch.optim.Adam(trainable, lr=1e-2)
for step in range(20):
    x = torch.randn(16, 5, 8)
    mixed = attention(x, x, x)[0]  # fault: unused-parameter
    loss = F.cross_entropy(head(mixed.mean(1)), x.mean(1)[:, :3].argmax(1))
    opt.zero_grad()
    loss.backward()
    opt.step()
