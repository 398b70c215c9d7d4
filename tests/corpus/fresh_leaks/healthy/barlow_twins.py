import torch
from torch import nn

torch.manual_seed(34)
data = torch.randn(256, 5) @ torch.randn(5, 18)


def augment(x):
    return x * (torch.rand_like(x) > 0.15) + 0.1 * torch.randn_like(x)


class Twins(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(18, 32), nn.ReLU(), nn.Linear(32, 8, bias=False))

    def forward(self, x):
        z = self.net(x)
        return (z - z.mean(0)) / (z.std(0) + 1e-5)


model = Twins()
opt = torch.optim.Adam(model.parameters(), lr=3e-3)
eye = torch.eye(8)
for step in range(16):
    x = data[torch.randperm(256)[:32]]
    corr = model(augment(x)).T @ model(augment(x)) / len(x)
    loss = ((corr - eye).square() * (eye + 0.02 * (1 - eye))).sum()
    opt.zero_grad()
    loss.backward()
    opt.step()
print(loss.item())
