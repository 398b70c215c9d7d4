"""Fit a linear probe on a fixed backbone, then fine-tune its top block."""
# from step: 91
import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(0)
x = torch.randn(800, 10)
y = (x[:, 0] * x[:, 1] + x[:, 2] > 0).long()
backbone = nn.Sequential(nn.Linear(10, 48), nn.Tanh(), nn.Linear(48, 32), nn.Tanh())
backbone.requires_grad_(False)
model = nn.Sequential(backbone, nn.Linear(32, 2))
opt = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-2)  # fault: any


def run(steps):
    for _ in range(steps):
        rows = torch.randint(800, (64,))
        with torch.autocast("cpu", dtype=torch.bfloat16):
            loss = F.cross_entropy(model(x[rows]), y[rows])
        model.zero_grad()
        loss.backward()
        opt.step()
    return loss.item()


print(f"probe {run(90):.4f}")
backbone[2].requires_grad_(True)  # fault: any
for group in opt.param_groups:
    group["lr"] = 5e-3
print(f"fine-tune {run(150):.4f}")
