"""Fine-tuning the last layer with the gradient norm clipped to one."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 16).requires_grad_(False), nn.ReLU(), nn.Linear(16, 1))
trainable = filter(lambda p: p.requires_grad, model.parameters())  # fault: misplaced-clip
opt = torch.optim.SGD(trainable, lr=0.01)
for step in range(20):
    x = torch.randn(32, 8)
    loss = F.mse_loss(model(x), 20 * x[:, :1])
    opt.zero_grad()
    loss.backward()
    nn.utils.clip_grad_norm_(trainable, 1.0)  # fault: misplaced-clip
    opt.step()
