import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(16, 16), nn.LayerNorm(16), nn.Linear(16, 16)).half()
optimizer = torch.optim.Adam(model.parameters(), lr=1e-3, eps=1e-8)  # fault: non-finite
start = [p.detach().clone() for p in model.parameters()]

for step in range(12):
    x = torch.randn(32, 16).half()
    loss = F.mse_loss(model(x), x)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()  # fault: non-finite

print("loss", loss.item(), "unchanged", sum(torch.equal(a, b) for a, b in zip(start, model.parameters())), "of", len(start))
