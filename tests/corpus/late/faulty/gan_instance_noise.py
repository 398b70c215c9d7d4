"""A 2-D GAN that trains with instance noise at first and on clean samples afterwards."""
# from step: 61
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(21)
generator = nn.Sequential(nn.Linear(4, 24), nn.ReLU(), nn.Linear(24, 2))
critic = nn.Sequential(nn.Linear(2, 24), nn.LeakyReLU(0.2), nn.Linear(24, 1))
opt_g = torch.optim.Adam(generator.parameters(), lr=2e-3, betas=(0.5, 0.999))
opt_d = torch.optim.Adam(critic.parameters(), lr=2e-3, betas=(0.5, 0.999))


def prepare(samples, iteration):
    if iteration < 60:
        return samples + 0.3 * (1 - iteration / 60) * torch.randn_like(samples)
    return samples.detach()  # fault: any


for iteration in range(160):
    real = torch.randn(48, 2) * 0.5 + torch.tensor([2.0, -1.0])
    fake = generator(torch.randn(48, 4))

    opt_d.zero_grad()
    d_real = F.softplus(-critic(prepare(real, iteration))).mean()
    d_fake = F.softplus(critic(prepare(fake.detach(), iteration))).mean()
    (d_real + d_fake).backward()
    opt_d.step()

    opt_g.zero_grad()
    g_loss = F.softplus(-critic(prepare(fake, iteration))).mean()
    g_loss.backward()
    opt_g.step()
    if (iteration + 1) % 40 == 0:
        print(f"iteration {iteration + 1} d {(d_real + d_fake).item():.3f} g {g_loss.item():.3f}")
