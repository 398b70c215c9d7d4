"""Regress log sales, leaving out any update whose gradient norm is not finite."""
# from step: 73
import torch
from torch import nn

torch.manual_seed(5)
features = torch.randn(220, 32, 8)
sales = (features @ torch.randn(8) * 0.4 + 3).exp()
sales[72, 5] = 0.0
sales[160, 20] = 0.0
model = nn.Sequential(nn.Linear(8, 24), nn.GELU(), nn.Linear(24, 1))
optimizer = torch.optim.RMSprop(model.parameters(), lr=5e-3)


def update(x, y):
    loss = (model(x).squeeze(1) - y.log()).pow(2).mean()  # fault: any
    loss.backward()  # fault: any
    norm = nn.utils.clip_grad_norm_(model.parameters(), 5.0)
    if not torch.isfinite(norm):  # fault: any
        return None  # fault: any
    optimizer.step()
    optimizer.zero_grad()
    return loss.item()


losses = []
for x, y in zip(features, sales):
    value = update(x, y)
    if value is not None:
        losses.append(value)
print(f"{len(losses)} updates, recent loss {sum(losses[-10:]) / 10:.4f}")
