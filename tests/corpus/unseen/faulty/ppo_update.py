"""Clipped policy-gradient updates for a Gaussian policy on a one-step control task."""
import torch
from torch import nn
from torch.distributions import Normal

SEED = 42

torch.manual_seed(SEED)
actor = nn.Sequential(nn.Linear(3, 16), nn.Tanh(), nn.Linear(16, 1))
log_std = nn.Parameter(torch.zeros(1))
optimizer = torch.optim.Adam([*actor.parameters(), log_std], lr=2e-2)


def policy(observation):
    return Normal(actor(observation), log_std.exp())


for step in range(1, 25):
    observation = torch.randn(128, 3)
    action = policy(observation).sample()
    reward = -(action - observation.sum(1, keepdim=True)).pow(2)
    advantage = (reward - reward.mean()) / (reward.std() + 1e-8)
    old_log_prob = policy(observation).log_prob(action)  # fault: any

    ratio = (policy(observation).log_prob(action) - old_log_prob).exp()  # fault: any
    loss = -torch.min(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if step % 8 == 0:
        print(f"step {step} reward {reward.mean():.3f} std {log_std.exp().item():.3f}")
