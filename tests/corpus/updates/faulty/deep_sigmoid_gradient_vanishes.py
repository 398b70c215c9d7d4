import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
layers = [m for _ in range(20) for m in (nn.Linear(16, 16), nn.Sigmoid())]  # fault: no-update
model = nn.Sequential(*layers)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
start = [p.detach().clone() for p in model.parameters()]

for step in range(12):
    x = torch.randn(32, 16)
    loss = F.mse_loss(model(x), x)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

print("loss", loss.item(), "unchanged", sum(torch.equal(a, b) for a, b in zip(start, model.parameters())), "of", len(start))
