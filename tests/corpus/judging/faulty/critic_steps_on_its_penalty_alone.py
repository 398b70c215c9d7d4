import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
critic = nn.Sequential(nn.Linear(2, 16), nn.Tanh(), nn.Linear(16, 1))
optimizer = torch.optim.Adam(critic.parameters(), lr=0.01)

for step in range(15):
    real, fake = torch.randn(32, 2) + 2, torch.randn(32, 2)
    loss = (F.softplus(-critic(real)) + F.softplus(critic(fake))).mean()  # fault: dropped-loss
    near = (real + 0.3 * torch.randn_like(real)).requires_grad_()
    (slope,) = torch.autograd.grad(critic(near).sigmoid().sum(), near, create_graph=True)
    penalty = 0.1 * (slope.norm(dim=1) - 1).square().mean()
    optimizer.zero_grad()
    penalty.backward()  # fault: dropped-loss
    optimizer.step()
    print(f"loss {loss.item():.3f}")
