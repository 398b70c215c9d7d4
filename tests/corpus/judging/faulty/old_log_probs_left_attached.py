"""One on-policy update per batch with a clipped ratio and an entropy bonus."""

import torch
from torch import nn

torch.manual_seed(0)
policy = nn.Linear(6, 4)
opt = torch.optim.Adam(policy.parameters(), lr=1e-2)


def surrogate(log_prob, advantage):
    old = log_prob.clone()  # fault: zero-gradient
    ratio = (log_prob - old).exp()  # fault: zero-gradient
    return -torch.min(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage).mean()


for step in range(20):
    state = torch.randn(64, 6)
    log_probs = policy(state).log_softmax(1)
    action = torch.multinomial(log_probs.detach().exp(), 1)
    reward = (action[:, 0] == state[:, :4].argmax(1)).float()
    advantage = reward - reward.mean()
    entropy = -(log_probs.exp() * log_probs).sum(1).mean()
    loss = surrogate(log_probs.gather(1, action)[:, 0], advantage) - 0.01 * entropy
    opt.zero_grad()
    loss.backward()
    opt.step()
