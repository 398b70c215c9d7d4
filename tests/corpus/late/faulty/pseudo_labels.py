"""Supervised training followed by self-training on confident pseudo-labels."""
# from step: 102
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(20)
means = torch.randn(4, 10)
model = nn.Sequential(nn.Linear(10, 24), nn.ReLU(), nn.Linear(24, 4))
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)


def draw(n):
    y = torch.randint(0, 4, (n,))
    return means[y] + 1.3 * torch.randn(n, 10), y


for _ in range(100):
    x, y = draw(24)
    loss = F.cross_entropy(model(x), y)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
print(f"supervised loss {loss.item():.4f}")

for _ in range(120):
    x, y = draw(24)
    unlabelled, _ = draw(48)
    with torch.no_grad():
        confidence, guess = model(unlabelled).softmax(1).max(1)
    noisy = model(unlabelled + 0.2 * torch.randn_like(unlabelled))
    consistency = (F.cross_entropy(noisy, guess, reduction="none") * (confidence > 0.8)).mean()
    loss = F.cross_entropy(model(x), y)
    loss.backward()  # fault: any
    consistency.backward()  # fault: any
    optimizer.step()  # fault: any
print(f"self-training loss {loss.item():.4f}")
