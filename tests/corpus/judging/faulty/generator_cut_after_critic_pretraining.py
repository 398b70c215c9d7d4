import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
generator = nn.Sequential(nn.Linear(3, 16), nn.ReLU(), nn.Linear(16, 2))
critic = nn.Sequential(nn.Linear(2, 16), nn.ReLU(), nn.Linear(16, 1))
for_generator = torch.optim.Adam(generator.parameters())
for_critic = torch.optim.Adam(critic.parameters())

for step in range(60):
    fake = generator(torch.randn(16, 3)).detach()  # fault: graph-cut
    loss = F.softplus(-critic(torch.randn(16, 2) + 2)) + F.softplus(critic(fake.detach()))
    for_critic.zero_grad()
    loss.mean().backward()
    for_critic.step()
    if step < 25:
        continue
    for_generator.zero_grad()
    F.softplus(-critic(fake)).mean().backward()
    for_generator.step()
