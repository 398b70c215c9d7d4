"""A linear probe on a frozen backbone."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
backbone = nn.Sequential(nn.Linear(8, 16), nn.GELU()).requires_grad_(False)
probe = nn.Linear(16, 3)


@torch.inference_mode()  # fault: autograd-error
def extract(x):
    return backbone(x)  # fault: autograd-error


opt = torch.optim.Adam(probe.parameters(), lr=1e-2)
for step in range(20):
    x = torch.randn(32, 8)
    loss = F.cross_entropy(probe(extract(x)), x[:, :3].argmax(1))
    opt.zero_grad()
    loss.backward()
    opt.step()
