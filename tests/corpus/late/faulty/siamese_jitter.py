"""Learn a contrastive embedding, with augmentation off for the last epochs."""
# from step: 101
import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(0)
prototypes = torch.randn(20, 10)
tower = nn.Sequential(nn.Linear(10, 32), nn.GELU(), nn.Linear(32, 6, bias=False))
opt = torch.optim.RMSprop(tower.parameters(), lr=2e-3)


def distance(a, b):
    squared = (a - b).pow(2).sum(-1)
    return squared.sqrt()  # fault: any


def train_epoch(jitter):
    for _ in range(25):
        left = torch.randint(20, (48,))
        right = torch.where(torch.rand(48) < 0.5, left, torch.randint(20, (48,)))
        a = tower(prototypes[left] + jitter * torch.randn(48, 10))
        b = tower(prototypes[right] + jitter * torch.randn(48, 10))
        d = distance(a, b)
        loss = torch.where(left == right, d, F.relu(3 - d)).pow(2).mean()
        opt.zero_grad()
        loss.backward()
        opt.step()
    return loss.item()


for jitter in [0.4, 0.4, 0.3, 0.2, 0.0, 0.0, 0.0]:
    print(f"loss {train_epoch(jitter):.4f}")
