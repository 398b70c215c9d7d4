import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
qkv, head = model = nn.ModuleList([nn.Linear(6, 24), nn.Linear(8, 1)])
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
for step in range(20):
    x = torch.randn(8, 5, 6)
    q, k, v = qkv(x).split(8, -1)
    weights = (q @ k.mT / 8**0.5).softmax(-1).detach()  # fault: graph-cut
    loss = F.mse_loss(head(weights @ v), x[..., :1].flip(1))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
