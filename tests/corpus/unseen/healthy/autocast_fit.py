"""Fit a multi-output regressor in bfloat16 autocast."""
import torch
from torch import nn

SEED = 33

torch.manual_seed(SEED)
x = torch.randn(128, 10)
y = torch.tanh(x @ torch.randn(10, 3))


def build():
    return nn.Sequential(nn.Linear(10, 32), nn.GELU(), nn.Linear(32, 3))


def fit(model, steps):
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    history = []
    with torch.autocast("cpu", dtype=torch.bfloat16, cache_enabled=False):
        for _ in range(steps):
            loss = nn.functional.mse_loss(model(x), y)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            history.append(loss.item())
    return history


if __name__ == "__main__":
    losses = fit(build(), 20)
    print(f"first {losses[0]:.4f} last {losses[-1]:.4f}")
