"""Fit boundary data first, then the ODE residual through a closure."""
import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(0)
net = nn.Sequential(nn.Linear(1, 20), nn.Tanh(), nn.Linear(20, 1))
opt = torch.optim.Adam(net.parameters(), lr=1e-2)
t_obs = torch.linspace(0, 0.6, 12)[:, None]
u_obs = torch.exp(-2 * t_obs)

for step in range(120):
    opt.zero_grad()
    loss = F.mse_loss(net(t_obs), u_obs)
    loss.backward()
    opt.step()


def closure():
    t = (2 * torch.rand(48, 1)).requires_grad_()
    u = net(t)
    (du,) = torch.autograd.grad(u.sum(), t, create_graph=True)
    total = (du + 2 * u).pow(2).mean() + F.mse_loss(net(t_obs), u_obs)
    net.zero_grad(set_to_none=False)
    total.backward()
    return total


for step in range(140):
    loss = opt.step(closure)
print(f"loss {loss.item():.5f}")
