"""REINFORCE with a learned baseline on a contextual bandit."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
actor, critic = nn.Linear(6, 4), nn.Linear(6, 1)
opt = torch.optim.SGD([*actor.parameters(), *critic.parameters()], lr=0.1)
for step in range(40):
    state = torch.randn(128, 6)
    policy = torch.distributions.Categorical(logits=actor(state))
    action = policy.sample()
    reward = (action == state[:, :4].argmax(1)).float()
    value = critic(state).squeeze(1)
    advantage = reward - value  # fault: graph-cut
    policy_loss = -(advantage * policy.log_prob(action)).mean()  # fault: graph-cut
    loss = policy_loss + F.mse_loss(value, reward)
    opt.zero_grad()
    loss.backward()
    opt.step()
