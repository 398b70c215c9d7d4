import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(21)
kind = torch.randint(3, (180,))
particles = torch.randn(180, 10, 4) + torch.randn(3, 1, 4)[kind]


class Perceiver(nn.Module):
    def __init__(self, dim=16):
        super().__init__()
        self.inp = nn.Linear(4, dim)
        self.latents = nn.Parameter(torch.randn(1, 4, dim))
        self.cross = nn.MultiheadAttention(dim, 2, batch_first=True)
        self.head = nn.Sequential(nn.LayerNorm(dim), nn.Linear(dim, 3))

    def forward(self, x):
        tokens = self.inp(x)
        z = self.latents.expand(tokens.size(0), -1, -1)
        z = z + self.cross(z, z, z)[0]  # fault: note
        return self.head(z.mean(1))


model = Perceiver()
opt = torch.optim.Adam(model.parameters(), lr=2e-3)
for x, y in zip(particles.split(12), kind.split(12)):
    loss = F.cross_entropy(model(x), y)  # fault: note
    opt.zero_grad()
    loss.backward()
    opt.step()
print(f"loss={loss.item():.4f}")
