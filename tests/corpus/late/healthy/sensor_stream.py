"""Fit a power-draw regressor on a stream of sensor windows, standardised per window."""
import numpy as np
import torch
from torch import nn

torch.manual_seed(0)
rng = np.random.default_rng(0)
readings = rng.normal(size=(200, 48, 6)).astype(np.float32)
readings[87:91, :, 4] = 2.0
power = readings @ np.array([1.0, -0.5, 0.3, 0.8, 0.1, -1.2], dtype=np.float32)


def standardise(window):
    centred = window - window.mean(0)
    return centred / window.std(0).clamp_min(1e-6)


def windows():
    for features, target in zip(readings, power):
        yield standardise(torch.from_numpy(features)), torch.from_numpy(target)


model = nn.Sequential(nn.Linear(6, 32), nn.SiLU(), nn.Linear(32, 1))
optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
for step, (x, y) in enumerate(windows(), 1):
    loss = nn.functional.smooth_l1_loss(model(x).squeeze(1), y)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if step % 50 == 0:
        print(f"step {step} loss {loss.item():.4f}")
