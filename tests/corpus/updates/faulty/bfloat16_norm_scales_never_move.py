"""A small network with a normalisation layer, trained in bfloat16."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 32), nn.RMSNorm(32), nn.GELU(), nn.Linear(32, 3))
model.to(torch.bfloat16)  # fault: no-update
opt = torch.optim.AdamW(model.parameters(), lr=1e-3, weight_decay=0.0)  # fault: no-update
for step in range(40):
    x = torch.randn(32, 8)
    logits = model(x.bfloat16())
    loss = F.cross_entropy(logits.float(), x[:, :3].argmax(1))
    opt.zero_grad()
    loss.backward()
    opt.step()  # fault: no-update
