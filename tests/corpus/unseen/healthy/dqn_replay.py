"""Fit a Q-network on a replay buffer, with a Polyak-averaged target and clipped gradients."""
import copy

import torch
from torch import nn

torch.manual_seed(36)
states = torch.randn(512, 4)
actions = torch.randint(0, 2, (512, 1))
next_states = 0.9 * states + 0.2 * (2 * actions - 1)
rewards = -next_states.pow(2).sum(1)
online = nn.Sequential(nn.Linear(4, 32), nn.ReLU(), nn.Linear(32, 2))
target = copy.deepcopy(online)
optimizer = torch.optim.SGD(online.parameters(), lr=0.05)

for step in range(1, 25):
    rows = torch.randint(0, 512, (64,))
    with torch.no_grad():
        goal = rewards[rows] + 0.9 * target(next_states[rows]).amax(1)
    q = online(states[rows]).gather(1, actions[rows]).squeeze(1)
    loss = nn.functional.mse_loss(q, goal)
    optimizer.zero_grad()
    loss.backward()
    norm = nn.utils.clip_grad_norm_(online.parameters(), 2.0)
    optimizer.step()
    with torch.no_grad():
        for slow, fast in zip(target.parameters(), online.parameters()):
            slow.lerp_(fast, 0.02)
    if step % 8 == 0:
        print(f"step {step} loss {loss.item():.4f} norm {norm:.3f}")
