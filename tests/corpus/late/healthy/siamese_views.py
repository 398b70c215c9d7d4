"""Learn a contrastive embedding, with lighter augmentation in the second half."""
import torch
from torch import nn

torch.manual_seed(2)
items = torch.randn(256, 10)
encoder = nn.Sequential(nn.Linear(10, 32), nn.Tanh(), nn.Linear(32, 8, bias=False))
optimizer = torch.optim.SGD(encoder.parameters(), lr=0.05, momentum=0.9)


def augment(x, probability):
    chosen = torch.rand(len(x), 1) < probability
    return torch.where(chosen, x + 0.2 * torch.randn_like(x), x)


def distance(a, b):
    return torch.linalg.vector_norm(a - b, dim=1)


for step in range(200):
    x = items[torch.randperm(256)[:32]]
    anchor = encoder(x)
    positive = encoder(augment(x, 1.0 if step < 100 else 0.7))
    negative = positive.roll(1, 0)
    loss = distance(anchor, positive).mean() + (2 - distance(anchor, negative)).relu().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if (step + 1) % 50 == 0:
        print(f"step {step + 1} loss {loss.item():.4f}")
