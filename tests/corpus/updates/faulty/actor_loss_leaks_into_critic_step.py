"""A deterministic actor and a critic: all gradients first, then both steps."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
actor = nn.Sequential(nn.Linear(4, 2), nn.Tanh())
critic = nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 1))
actor_opt = torch.optim.SGD(actor.parameters(), lr=0.05)
critic_opt = torch.optim.SGD(critic.parameters(), lr=0.05)
for step in range(40):
    state, action = torch.randn(64, 4), torch.rand(64, 2) * 2 - 1
    reward = -(action - state[:, :2].tanh()).square().sum(1, keepdim=True)
    critic_loss = F.mse_loss(critic(torch.cat([state, action], 1)), reward)
    actor_loss = -critic(torch.cat([state, actor(state)], 1)).mean()  # fault: step-order
    critic_opt.zero_grad()
    critic_loss.backward()
    actor_opt.zero_grad()
    actor_loss.backward()  # fault: step-order
    critic_opt.step()  # fault: step-order
    actor_opt.step()
