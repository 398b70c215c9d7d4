import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(42)
V, BOS = 20, 0
lines = 1 + (torch.randint(V, (120, 1)) + torch.randint(1, 3, (120, 9)).cumsum(1)) % (V - 1)


class SentenceVAE(nn.Module):
    def __init__(self):
        super().__init__()
        self.emb = nn.Embedding(V, 12)
        self.enc, self.dec = nn.GRU(12, 24, batch_first=True), nn.GRU(12, 24, batch_first=True)
        self.to_latent, self.from_latent, self.out = nn.Linear(24, 8), nn.Linear(4, 24), nn.Linear(24, V)

    def forward(self, ids):
        mu, logvar = self.to_latent(self.enc(self.emb(ids))[1][0]).chunk(2, -1)
        z = mu + torch.randn_like(mu) * (0.5 * logvar).exp()
        previous = F.pad(ids[:, :-1], (1, 0), value=BOS)
        h, _ = self.dec(self.emb(previous), self.from_latent(z).tanh()[None])
        return self.out(h), 0.5 * (mu ** 2 + logvar.exp() - 1 - logvar).sum(1).mean()


vae = SentenceVAE()
opt = torch.optim.Adam(vae.parameters(), lr=5e-3)
for step, ids in enumerate(lines.split(8), 1):
    logits, kl = vae(ids)
    loss = F.cross_entropy(logits.transpose(1, 2), ids, reduction="sum") / len(ids) + min(1.0, step / 10) * kl
    opt.zero_grad()
    loss.backward()
    opt.step()
print("negative elbo", loss.item())
