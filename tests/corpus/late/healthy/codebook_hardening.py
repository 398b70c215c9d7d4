"""Train a checkpointed discrete bottleneck with soft and then hard codes."""
import torch
import torch.nn as nn
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

torch.manual_seed(0)


class Bottleneck(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(8, 24), nn.GELU(), nn.Linear(24, 10))
        self.codebook = nn.Parameter(torch.randn(10, 6))
        self.decoder = nn.Linear(6, 8)

    def forward(self, x, hard):
        probs = checkpoint(self.encoder, x, use_reentrant=False).softmax(-1)
        if hard:
            picked = F.one_hot(probs.argmax(-1), 10).float()
            probs = picked + probs - probs.detach()
        return self.decoder(probs @ self.codebook)


data = torch.randn(10, 8)[torch.randint(10, (800,))] + 0.3 * torch.randn(800, 8)
model = Bottleneck()
params = list(model.parameters())
for step in range(1, 241):
    x = data[torch.randint(800, (48,))]
    loss = F.mse_loss(model(x, hard=step > 110), x)
    model.zero_grad()
    loss.backward()
    with torch.no_grad():
        for p in params:
            if p.grad is not None:
                p -= 0.3 * p.grad
print(f"loss {loss.item():.4f}")
