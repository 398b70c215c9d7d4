import torch
from torch import nn
from torch.nn import functional as F

torch.manual_seed(0)
body, actor, critic = nn.Linear(4, 16), nn.Linear(16, 2), nn.Linear(16, 1)
optimizer = torch.optim.Adam(nn.ModuleList([body, actor, critic]).parameters())
for _ in range(12):
    hidden = body(torch.randn(5, 4)).relu()
    actions, returns = torch.randint(2, (5,)), torch.randn(5, 1)
    policy, value = actor(hidden).softmax(1), critic(hidden)
    chosen = torch.tensor([[p[a]] for p, a in zip(policy, actions)])  # fault: graph-cut
    loss = -chosen.log() * (returns - value).detach() + F.smooth_l1_loss(value, returns)
    optimizer.zero_grad()
    loss.mean().backward()
    optimizer.step()
