"""Estimate the Wasserstein distance of two samples with a gradient-penalised critic."""
import torch
from torch import nn

SEED = 41

torch.manual_seed(SEED)
critic = nn.Sequential(nn.Linear(3, 32), nn.Softplus(), nn.Linear(32, 1, bias=False))
optimizer = torch.optim.Adam(critic.parameters(), lr=2e-2, betas=(0.5, 0.9))


def gradient_penalty(a, b):
    mixed = torch.lerp(a, b, torch.rand(len(a), 1)).requires_grad_()
    (slope,) = torch.autograd.grad(critic(mixed).sum(), mixed, create_graph=True)
    return (slope.norm(dim=1) - 1).pow(2).mean()


def samples(n):
    return torch.randn(n, 3) + 1.0, torch.randn(n, 3) * 0.5


for step in range(1, 25):
    a, b = samples(64)
    distance = critic(a).mean() - critic(b).mean()
    penalty = gradient_penalty(a, b)
    loss = 10 * penalty - distance
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if step % 8 == 0:
        print(f"step {step} distance {distance.item():.3f} penalty {penalty.item():.3f}")
