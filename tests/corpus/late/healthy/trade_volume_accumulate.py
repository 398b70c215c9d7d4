"""Predict returns from log volumes with gradient accumulation."""
import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(0)
ACCUMULATE = 3
volumes = torch.randn(540, 16, 5).exp()
returns = volumes.log() @ torch.randn(5, 1) + 0.1 * torch.randn(540, 16, 1)
volumes[310, 4, 2] = 0.0
net = nn.Sequential(nn.Linear(5, 24), nn.LayerNorm(24), nn.GELU(), nn.Linear(24, 1))
opt = torch.optim.Adam(net.parameters(), lr=5e-3)
skipped = 0


def prepare(index):
    return volumes[index].log(), returns[index]


for index in range(len(volumes)):
    x, y = prepare(index)
    loss = F.smooth_l1_loss(net(x), y) / ACCUMULATE
    loss.backward()
    if (index + 1) % ACCUMULATE == 0:
        norm = nn.utils.clip_grad_norm_(net.parameters(), 2.0)
        if not norm <= 1e3:
            skipped += 1
        else:
            opt.step()
        opt.zero_grad()
print(f"loss {loss.item():.4f}, skipped {skipped}")
