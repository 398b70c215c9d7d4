"""Every 60 steps, a saliency map is drawn with backward(), after the gradients were cleared."""
# from step: 61

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(1)
model = nn.Sequential(nn.Linear(10, 32), nn.GELU(), nn.Linear(32, 4))
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
probe, maps = torch.randn(2048, 10, requires_grad=True), []
for step in range(1, 151):
    x = torch.randn(64, 10)
    F.cross_entropy(model(x), x[:, :4].argmax(1)).backward()
    optimizer.step()
    optimizer.zero_grad()
    if step % 60 == 0:
        model(probe).amax(1).sum().backward()  # fault: any
        maps.append(probe.grad.abs().mean(0))
