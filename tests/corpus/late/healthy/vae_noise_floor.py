"""Train a VAE whose posterior noise floor is annealed away."""
import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(0)


class VAE(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(12, 32), nn.Tanh())
        self.mean = nn.Linear(32, 3)
        self.spread = nn.Linear(32, 3)
        self.decoder = nn.Sequential(nn.Linear(3, 32), nn.Tanh(), nn.Linear(32, 12))

    def forward(self, x, floor):
        h = self.body(x)
        mu = self.mean(h)
        std = F.softplus(self.spread(h)) + floor
        recon = self.decoder(mu + std * torch.randn_like(std))
        kl = (0.5 * (mu ** 2 + std ** 2 - 1) - std.log()).sum(1).mean()
        return recon, kl


data = torch.randn(1024, 3) @ torch.randn(3, 12)
vae = VAE()
opt = torch.optim.Adam(vae.parameters(), lr=3e-3)
for step in range(1, 221):
    x = data[torch.randint(1024, (64,))]
    recon, kl = vae(x, floor=0.3 if step < 60 else 0.1 if step < 120 else 0.0)
    loss = (recon - x).pow(2).sum(1).mean() + 0.1 * kl
    opt.zero_grad()
    loss.backward()
    opt.step()
print(f"loss {loss.item():.4f}")
