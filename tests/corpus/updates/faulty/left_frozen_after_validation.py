import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(16, 16), nn.LayerNorm(16), nn.Linear(16, 16))
scale = nn.Parameter(torch.ones(()))
optimizer = torch.optim.Adam([*model.parameters(), scale], lr=1e-2)
start = [p.detach().clone() for p in model.parameters()]

for step in range(12):
    x = torch.randn(32, 16)
    loss = F.mse_loss(scale * model(x), x)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if step == 2:  # validation
        model.requires_grad_(False)  # fault: no-update
        model(torch.randn(32, 16))
        start = [p.detach().clone() for p in model.parameters()]

print("loss", loss.item(), "unchanged", sum(torch.equal(a, b) for a, b in zip(start, model.parameters())), "of", len(start))
