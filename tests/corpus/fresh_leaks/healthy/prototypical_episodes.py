import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(50)
WAYS, SHOTS, QUERIES = 4, 3, 2
classes = torch.randn(30, 14)


class ProtoNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Sequential(nn.Linear(14, 32), nn.ReLU(), nn.Linear(32, 10, bias=False))

    def forward(self, episode):
        z = self.embed(episode).view(SHOTS + QUERIES, WAYS, -1)
        prototypes, queries = z[:SHOTS].mean(0), z[SHOTS:].flatten(0, 1)
        return -(queries[:, None] - prototypes).square().sum(-1)


net = ProtoNet()
opt = torch.optim.Adam(net.parameters(), lr=3e-3)
for episode in range(18):
    x = classes[torch.randperm(30)[:WAYS]].repeat(SHOTS + QUERIES, 1)
    loss = F.cross_entropy(net(x + 0.8 * torch.randn_like(x)), torch.arange(WAYS).repeat(QUERIES))
    opt.zero_grad()
    loss.backward()
    opt.step()
print(loss.item())
