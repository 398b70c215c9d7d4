import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
body, head = model = nn.ModuleList([nn.Linear(6, 8), nn.Linear(8, 1)])
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
for step in range(20):
    x = torch.randn(16, 6)
    clean, noisy = body(torch.cat([x, x + 0.1 * torch.randn_like(x)])).chunk(2)
    loss = F.mse_loss(head(noisy * clean.detach().sigmoid()), x[:, :1])
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
