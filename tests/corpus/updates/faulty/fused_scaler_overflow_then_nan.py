"""After one ordinary overflow, a term with a NaN gradient stops all training."""

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 1))
x = torch.randn(32, 8)
y = x[:, :1] - x[:, 1:2]
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, fused=True)
scaler = torch.amp.GradScaler("cpu", init_scale=2.0**17)
for step in range(14):
    optimizer.zero_grad()
    with torch.autocast("cpu", dtype=torch.float16):
        out = model(x)
    loss = nn.functional.mse_loss(out.float(), y)
    if step >= 1:
        gaps = (out - out.T).float().square().sqrt()  # fault: non-finite
        loss = loss + 0.1 * gaps.mean()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
print("loss", round(loss.item(), 5), "first layer", round(model[0].weight.abs().sum().item(), 5))
