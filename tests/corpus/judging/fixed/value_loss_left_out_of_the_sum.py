import torch
from torch import nn

torch.manual_seed(0)
trunk = nn.Sequential(nn.Linear(4, 16), nn.Tanh())
actor, critic = nn.Linear(16, 2), nn.Linear(16, 1)
optimizer = torch.optim.Adam([*trunk.parameters(), *actor.parameters(), *critic.parameters()], 0.01)

for step in range(15):
    actor_terms, critic_terms = [], []
    for state in torch.randn(6, 4):
        hidden = trunk(state)
        choice = torch.distributions.Categorical(logits=actor(hidden))
        action, estimate = choice.sample(), critic(hidden)[0]
        payoff = state[0] * action
        actor_terms.append(-choice.log_prob(action) * (payoff - estimate.item()))
        critic_terms.append((estimate - payoff).square())
    loss = torch.stack(actor_terms).sum() + torch.stack(critic_terms).sum()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
