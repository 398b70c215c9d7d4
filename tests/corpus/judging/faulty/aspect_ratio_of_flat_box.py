"""An aspect-ratio term on boxes that are clipped to the image."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
net = nn.Linear(6, 4)
opt = torch.optim.SGD(net.parameters(), lr=0.02)
for step in range(20):
    x = torch.randn(32, 6)
    truth = torch.rand(32, 2) * 0.5 + 0.2
    raw = net(x)
    low = raw[:, :2].sigmoid()
    high = (low + 0.3 * raw[:, 2:].exp()).clamp(max=0.7)
    size = high - low.clamp(max=0.7)
    valid = (size > 0).all(1)
    ratio = torch.atan(size[:, 0] / size[:, 1])  # fault: non-finite
    aspect = (ratio - torch.atan(truth[:, 0] / truth[:, 1])).square()
    loss = F.l1_loss(size, truth) + 0.1 * aspect[valid].mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
