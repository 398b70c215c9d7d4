"""Regress three station readings from a stream that has gaps."""
import numpy as np
import torch
import torch.nn as nn

torch.manual_seed(0)
rng = np.random.default_rng(0)
features = rng.normal(size=(240, 32, 8)).astype("float32")
readings = np.tanh(features @ rng.normal(size=(8, 3))).astype("float32")
readings[130:138, :5, 2] = np.nan
net = nn.Sequential(nn.Linear(8, 32), nn.SiLU(), nn.Linear(32, 3))
opt = torch.optim.SGD(net.parameters(), lr=0.05, momentum=0.9, nesterov=True)


def observed_mse(pred, target):
    seen = ~target.isnan()
    residual = torch.where(seen, pred - target, 0.0)
    return residual.pow(2).sum() / seen.sum()


for day in range(len(features)):
    x = torch.from_numpy(features[day])
    y = torch.from_numpy(readings[day])
    loss = observed_mse(net(x), y)
    opt.zero_grad()
    loss.backward()
    opt.step()
    if day % 60 == 59:
        print(f"day {day} loss {loss.item():.4f}")
