"""Regress house prices under float16 autocast with a gradient scaler."""
import torch
from torch import nn

torch.manual_seed(32)
features = torch.randn(768, 7)
prices = 300_000 + 40_000 * features @ torch.randn(7, 1)
mean, spread = prices.mean(), prices.std()
model = nn.Sequential(nn.Linear(7, 32), nn.ReLU(), nn.Linear(32, 1))
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
scaler = torch.amp.GradScaler("cpu", init_scale=2.0**18)


def batch_loss(x, y):
    with torch.autocast("cpu", dtype=torch.float16):
        predicted = model(x) * spread + mean  # fault: any
        return ((predicted - y) / spread).pow(2).mean()


def train():
    for step, (x, y) in enumerate(zip(features.split(32), prices.split(32)), 1):
        optimizer.zero_grad()
        loss = batch_loss(x, y)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        if step % 8 == 0:
            print(f"step {step} loss {loss.item():.4f} scale {scaler.get_scale():g}")


train()
