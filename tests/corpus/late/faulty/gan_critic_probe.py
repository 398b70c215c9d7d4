"""Train a small GAN and inspect the critic's input saliency now and then."""
# from step: 81
import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(0)
gen = nn.Sequential(nn.Linear(4, 24), nn.LeakyReLU(0.2), nn.Linear(24, 2))
trunk = nn.Sequential(nn.Linear(2, 24), nn.LeakyReLU(0.2))
critic = nn.Sequential(trunk, nn.Linear(24, 1))
opt_g = torch.optim.Adam(gen.parameters(), lr=2e-3, betas=(0.5, 0.99))
opt_d = torch.optim.Adam(critic.parameters(), lr=2e-3, betas=(0.5, 0.99))


def sample_real(n):
    return 0.5 * torch.randn(n, 2) + torch.tensor([1.5, -1.0])


def saliency():
    critic.requires_grad_(False)  # fault: any
    points = sample_real(128).requires_grad_()
    critic(points).sum().backward()
    critic[-1].requires_grad_(True)  # fault: any
    return points.grad.abs().mean().item()


for step in range(1, 221):
    fake = gen(torch.randn(64, 4))
    loss_d = (F.softplus(-critic(sample_real(64))) + F.softplus(critic(fake.detach()))).mean()
    opt_d.zero_grad()
    loss_d.backward()
    opt_d.step()
    loss_g = F.softplus(-critic(fake)).mean()
    opt_g.zero_grad()
    loss_g.backward()
    opt_g.step()
    if step % 80 == 0:
        print(f"step {step} saliency {saliency():.4f}")
