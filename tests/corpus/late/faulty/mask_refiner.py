"""Train a small segmenter; the last stage adds a Dice loss that ignores the border."""
# from step: 161
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(23)
model = nn.Sequential(nn.Conv2d(1, 4, 3, padding=1), nn.ReLU(), nn.Conv2d(4, 1, 3, padding=1))
optimizer = torch.optim.Adamax(model.parameters(), lr=1e-2)
interior = F.pad(torch.ones(6, 6), (1, 1, 1, 1))


def batch(n):
    image = torch.randn(n, 1, 8, 8)
    return image, (F.avg_pool2d(image, 3, 1, 1) > 0.1).float()


def dice_loss(logits, mask):
    probability = logits.sigmoid()
    probability *= interior  # fault: any
    overlap = (probability * mask).sum()
    return 1 - (2 * overlap + 1) / (probability.sum() + (mask * interior).sum() + 1)


for step in range(1, 221):
    image, mask = batch(8)
    logits = model(image)
    loss = F.binary_cross_entropy_with_logits(logits, mask)
    if step > 160:
        loss += dice_loss(logits, mask)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if step % 55 == 0:
        print(f"step {step} loss {loss.item():.4f}")
