"""Train an autoencoder with categorical latents and an annealed Gumbel temperature."""
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(4)
centres = torch.randn(6, 14)
encoder = nn.Sequential(nn.Linear(14, 32), nn.ReLU(), nn.Linear(32, 24))
decoder = nn.Sequential(nn.Linear(24, 32), nn.ReLU(), nn.Linear(32, 14))
optimizer = torch.optim.Adam([*encoder.parameters(), *decoder.parameters()], lr=3e-3)


def temperature(step):
    return max(0.3, 1.5 - 0.5 * (step // 50))


def elbo(x, tau):
    logits = encoder(x).view(-1, 4, 6)
    codes = F.gumbel_softmax(logits, tau=tau)
    log_q = logits.log_softmax(-1)
    negative_entropy = (log_q.exp() * log_q).sum((1, 2)).mean()
    return F.mse_loss(decoder(codes.flatten(1)), x) + 0.01 * negative_entropy


for step in range(240):
    x = centres[torch.randint(0, 6, (48,))] + 0.1 * torch.randn(48, 14)
    loss = elbo(x, temperature(step))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if (step + 1) % 60 == 0:
        print(f"step {step + 1} loss {loss.item():.4f}")
