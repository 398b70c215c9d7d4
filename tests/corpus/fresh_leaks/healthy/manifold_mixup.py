import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(32)
X = torch.randn(240, 10)
Y = F.one_hot((X @ torch.randn(10, 3)).argmax(1), 3).float()


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.lower = nn.Sequential(nn.Linear(10, 24), nn.ReLU())
        self.upper = nn.Sequential(nn.Linear(24, 24), nn.ReLU(), nn.Linear(24, 3))

    def forward(self, x, lam=1.0):
        h = self.lower(x)
        if self.training:
            h = lam * h + (1 - lam) * h.flip(0)
        return self.upper(h)


net = Net()
opt = torch.optim.Adam(net.parameters(), lr=1e-2)
for x, y in zip(X.split(16), Y.split(16)):
    lam = torch.distributions.Beta(2.0, 2.0).sample().item()
    loss = F.cross_entropy(net(x, lam), lam * y + (1 - lam) * y.flip(0))
    opt.zero_grad()
    loss.backward()
    opt.step()
print(loss.item())
