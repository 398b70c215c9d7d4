"""A VAE that is warmed up as a plain autoencoder before a free-bits KL term is added."""
import torch
from torch import nn

torch.manual_seed(14)
data = torch.tanh(torch.randn(512, 3) @ torch.randn(3, 16))


class VAE(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(16, 32), nn.ELU(), nn.Linear(32, 8))
        self.decoder = nn.Sequential(nn.Linear(4, 32), nn.ELU(), nn.Linear(32, 16))

    def forward(self, x):
        mu, logvar = self.encoder(x).chunk(2, 1)
        return self.decoder(mu + torch.randn_like(mu) * (logvar / 2).exp()), mu, logvar


vae = VAE()
optimizer = torch.optim.Adam(vae.parameters(), lr=4e-3)
for step in range(1, 221):
    x = data[torch.randint(0, 512, (48,))]
    recon, mu, logvar = vae(x)
    loss = (recon - x).pow(2).sum(1).mean()
    if step > 80:
        kl = 0.5 * (mu.pow(2) + logvar.exp() - 1 - logvar).sum(1).mean()
        loss = loss + 0.5 * (kl if kl.item() > 1.0 else 1.0)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if step % 110 == 0:
        print(f"step {step} loss {loss.item():.4f} kl {kl.item():.3f}")
