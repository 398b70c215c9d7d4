"""Train a denoiser and validate it with exponentially averaged weights."""
import copy

import torch
from torch import nn

torch.manual_seed(13)
basis = torch.randn(3, 12)


class Trainer:
    def __init__(self):
        self.net = nn.Sequential(nn.Linear(12, 32), nn.SiLU(), nn.Linear(32, 12))
        self.optimizer = torch.optim.Adam(self.net.parameters(), lr=3e-3)
        self.shadow = copy.deepcopy(self.net.state_dict())

    def loss(self, n):
        clean = torch.randn(n, 3) @ basis
        return (self.net(clean + 0.5 * torch.randn_like(clean)) - clean).pow(2).mean()

    def step(self):
        self.optimizer.zero_grad()
        self.loss(32).backward()
        self.optimizer.step()
        for name, value in self.net.state_dict().items():
            self.shadow[name].lerp_(value, 0.1)

    @torch.no_grad()
    def validate(self):
        backup, self.net = self.net, copy.deepcopy(self.net)
        self.net.load_state_dict(self.shadow)
        value = self.loss(512).item()
        self.net = backup
        return value


trainer = Trainer()
for step in range(1, 226):
    trainer.step()
    if step % 75 == 0:
        print(f"step {step} valid {trainer.validate():.4f}")
