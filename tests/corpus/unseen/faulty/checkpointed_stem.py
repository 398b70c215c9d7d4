"""Train a small image classifier with activation checkpointing on its stem."""
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

torch.manual_seed(47)
templates = torch.randn(3, 1, 6, 6)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(1, 4, 3), nn.GELU(), nn.Conv2d(4, 4, 3), nn.GELU())
        self.head = nn.Linear(16, 3)

    def forward(self, images):
        features = checkpoint(self.stem, images, use_reentrant=True)  # fault: any
        return self.head(features.flatten(1))


net = Net()
optimizer = torch.optim.Adam(net.parameters(), lr=1e-2)
for step in range(1, 21):
    labels = torch.randint(0, 3, (24,))
    images = templates[labels] + 0.7 * torch.randn(24, 1, 6, 6)
    loss = nn.functional.cross_entropy(net(images), labels)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if step % 10 == 0:
        print(f"step {step} loss {loss.item():.4f}")
