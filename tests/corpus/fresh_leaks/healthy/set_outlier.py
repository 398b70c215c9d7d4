import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(36)


def one_set():
    points = 0.4 * torch.randn(14, 6) + 2 * torch.randn(6)
    odd = torch.rand(14) < 0.2
    return points + 1.5 * odd[:, None] * torch.randn(14, 6), odd.float()


class Equivariant(nn.Module):
    def __init__(self, n_in, n_out):
        super().__init__()
        self.each, self.pooled = nn.Linear(n_in, n_out), nn.Linear(n_in, n_out, bias=False)

    def forward(self, members):
        return self.each(members) - self.pooled(members.mean(0, keepdim=True))


model = nn.Sequential(Equivariant(6, 24), nn.ELU(), Equivariant(24, 24), nn.ELU(), nn.Linear(24, 1))
opt = torch.optim.Adam(model.parameters(), lr=5e-3)
for step in range(20):
    points, odd = one_set()
    loss = F.binary_cross_entropy_with_logits(model(points).squeeze(1), odd)
    opt.zero_grad()
    loss.backward()
    opt.step()
print(loss.item())
