"""REINFORCE on a contextual bandit, with a fresh cosine cycle for each difficulty stage."""
# from step: 81
import math

import torch
from torch import nn

torch.manual_seed(19)
STAGE_STEPS = 80
payoff = torch.randn(6, 4)
policy = nn.Sequential(nn.Linear(6, 24), nn.Tanh(), nn.Linear(24, 4))
optimizer = torch.optim.Adam(policy.parameters(), lr=1e-2)


def play(noise):
    context = torch.randn(64, 6)
    dist = torch.distributions.Categorical(logits=policy(context))
    action = dist.sample()
    reward = (context @ payoff).gather(1, action[:, None]).squeeze(1)
    return dist.log_prob(action), reward + noise * torch.randn(64)


for noise in (0.1, 0.5, 1.0):
    peak = optimizer.param_groups[0]["lr"]  # fault: any
    for step in range(1, STAGE_STEPS + 1):
        log_prob, reward = play(noise)
        loss = -(log_prob * (reward - reward.mean())).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        for group in optimizer.param_groups:
            group["lr"] = peak * (1 + math.cos(math.pi * step / STAGE_STEPS)) / 2  # fault: any
    print(f"noise {noise} mean reward {reward.mean():.3f}")
