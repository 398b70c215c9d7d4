"""The reward never matches, so every group-relative advantage is zero and nothing learns."""
import torch
from torch import nn

torch.manual_seed(0)
letters = "abcd"
model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 4))
optimizer = torch.optim.Adam(model.parameters(), 1e-2)
for _ in range(12):
    policy = torch.distributions.Categorical(logits=model(torch.randn(16, 4)))
    choice = policy.sample()
    rewards = torch.tensor([float(letters[i] == "A") for i in choice.tolist()])  # fault: zero-gradient
    advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-4)
    loss = -(policy.log_prob(choice) * advantages).mean()  # fault: zero-gradient
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
