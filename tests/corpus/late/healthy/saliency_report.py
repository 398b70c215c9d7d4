"""Train a 1-D convolutional classifier and report input saliency now and then."""
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(7)
patterns = torch.randn(3, 2, 16)
stem = nn.Sequential(nn.Conv1d(2, 6, 3, padding=1), nn.ReLU(), nn.Flatten())
head = nn.Sequential(nn.Linear(96, 16), nn.ReLU(), nn.Linear(16, 3))
model = nn.Sequential(stem, head)
optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)


def sample(n):
    y = torch.randint(0, 3, (n,))
    return patterns[y] + 2 * torch.randn(n, 2, 16), y


def saliency():
    x, y = sample(64)
    x.requires_grad_()
    model.requires_grad_(False)
    F.cross_entropy(model(x), y).backward()
    model.requires_grad_(True)
    return x.grad.abs().mean().item()


for step in range(1, 241):
    x, y = sample(32)
    optimizer.zero_grad()
    loss = F.cross_entropy(model(x), y)
    loss.backward()
    optimizer.step()
    if step % 80 == 0:
        print(f"step {step} loss {loss.item():.4f} saliency {saliency():.5f}")
