"""Calibrate a hidden layer's thresholds for sparse activations mid-training."""
import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(0)
x = torch.randn(1000, 10)
y = (x @ torch.randn(10, 3)).argmax(1)
net = nn.Sequential(
    nn.Linear(10, 32),
    nn.ReLU(),
    nn.Linear(32, 3),
)
opt = torch.optim.SGD(net.parameters(), lr=0.1, momentum=0.5)


@torch.no_grad()
def calibrate(layer, keep):
    response = layer(x)
    cutoff = response.quantile(1 - keep, dim=0)
    layer.bias.sub_(cutoff)


for step in range(1, 301):
    rows = torch.randint(1000, (64,))
    loss = F.cross_entropy(net(x[rows]), y[rows])
    opt.zero_grad()
    loss.backward()
    opt.step()
    if step == 110:
        calibrate(net[0], keep=0.2)
print(f"loss {loss.item():.4f}")
