"""Native code fills a fresh tensor through its address, as a Triton or C++ kernel does."""

import ctypes

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 1))
x = torch.randn(32, 8)
y = x[:, :1] - x[:, 1:2]
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)


def native_copy(source):
    out = torch.empty_like(source)
    ctypes.memmove(out.data_ptr(), source.data_ptr(), source.nbytes)  # fault: graph-cut
    return out


for step in range(14):
    optimizer.zero_grad()
    hidden = model[1](model[0](x))
    mixed = hidden + native_copy(hidden * hidden)  # fault: graph-cut
    loss = nn.functional.mse_loss(model[2](mixed), y)
    loss.backward()
    optimizer.step()
print("loss", round(loss.item(), 5), "first layer", round(model[0].weight.abs().sum().item(), 5))
