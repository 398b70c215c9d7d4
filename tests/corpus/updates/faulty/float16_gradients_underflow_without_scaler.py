"""Dense regression of small displacements under float16 autocast."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 64))
opt = torch.optim.Adam(model.parameters(), lr=1e-2, eps=1e-12)
mixing = torch.randn(8, 64) * 0.3
for step in range(20):
    x = torch.randn(256, 8)
    with torch.autocast("cpu", dtype=torch.float16):  # fault: no-update
        out = model(x)  # fault: no-update
    loss = F.mse_loss(0.01 * out.float(), 0.01 * x @ mixing)  # fault: no-update
    opt.zero_grad()
    loss.backward()  # fault: no-update
    opt.step()
