"""A least-squares GAN on a ring of points, updating the generator first."""
import torch
from torch import nn

SEED = 44

torch.manual_seed(SEED)
G = nn.Sequential(nn.Linear(3, 24), nn.ReLU(), nn.Linear(24, 2))
D = nn.Sequential(nn.Linear(2, 24), nn.LeakyReLU(0.2), nn.Linear(24, 1))
opt_g = torch.optim.RMSprop(G.parameters(), lr=2e-3)
opt_d = torch.optim.RMSprop(D.parameters(), lr=2e-3)


def ring(n):
    angle = torch.rand(n) * 2 * torch.pi
    return 2 * torch.stack([angle.cos(), angle.sin()], 1)


for iteration in range(1, 15):
    opt_d.zero_grad()
    opt_g.zero_grad()
    fake = G(torch.randn(64, 3))
    g_loss = (D(fake) - 1).pow(2).mean()
    g_loss.backward(inputs=list(G.parameters()))
    opt_g.step()

    d_loss = (D(ring(64)) - 1).pow(2).mean() + D(fake.detach()).pow(2).mean()
    d_loss.backward()
    opt_d.step()
    if iteration % 7 == 0:
        print(f"iteration {iteration} g {g_loss.item():.3f} d {d_loss.item():.3f}")
