"""Calibrate the per-channel gains of a bfloat16 sensor front end."""
import torch
from torch import nn

SEED = 31

torch.manual_seed(SEED)


class Gains(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.pre = nn.Parameter(torch.ones(channels))
        self.post = nn.Parameter(torch.ones(channels))

    def forward(self, x):
        return torch.tanh(x * self.pre.to(x.dtype)) * self.post.to(x.dtype)


raw = torch.randn(256, 16).bfloat16()
reference = torch.tanh(raw.float() * 1.1) * (1 + 0.1 * torch.rand(16))
model = Gains(16).to(torch.bfloat16)  # fault: any
optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)  # fault: any

for step in range(1, 25):
    loss = nn.functional.mse_loss(model(raw).float(), reference)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if step % 8 == 0:
        print(f"step {step} loss {loss.item():.6f}")
