"""Solve a contextual bandit with REINFORCE and standardised rewards."""
import torch
import torch.nn as nn

torch.manual_seed(0)
contexts = torch.randn(8, 6)
best_arm = torch.randint(4, (8,))
policy = nn.Sequential(nn.Linear(6, 24), nn.Tanh(), nn.Linear(24, 4))
opt = torch.optim.Adam(policy.parameters(), lr=3e-3)


def rollout(n):
    state = torch.randint(8, (n,))
    log_probs = policy(contexts[state]).log_softmax(-1)
    gumbel = -torch.empty(n, 4).exponential_().log()
    action = (log_probs.detach() + gumbel).argmax(-1)
    reward = (action == best_arm[state]).float()
    return log_probs, action, reward


for update in range(260):
    log_probs, action, reward = rollout(48)
    advantage = (reward - reward.mean()) / (reward.std() + 1e-6)
    entropy = -(log_probs.exp() * log_probs).sum(-1).mean()
    loss = -(log_probs.gather(1, action[:, None])[:, 0] * advantage).mean() - 0.05 * entropy
    opt.zero_grad()
    loss.backward()
    opt.step()
print(f"reward {reward.mean().item():.3f}")
