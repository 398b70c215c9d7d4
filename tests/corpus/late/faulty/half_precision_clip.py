"""Train under float16 autocast with loss scaling and gradient clipping."""
# from step: 92
import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(0)
x = torch.randn(1024, 12)
y = (x @ torch.randn(12, 4) + torch.randn(1024, 4)).argmax(1)
net = nn.Sequential(nn.Linear(12, 24), nn.ReLU(), nn.Linear(24, 4))
opt = torch.optim.AdamW(net.parameters(), lr=4e-3)
scaler = torch.amp.GradScaler("cpu", init_scale=1024.0, growth_interval=10)


def train_step(inputs, labels):
    opt.zero_grad()
    with torch.autocast("cpu", dtype=torch.float16):
        loss = F.cross_entropy(net(inputs), labels)
    scaler.scale(loss).backward()  # fault: any
    scaler.unscale_(opt)
    nn.utils.clip_grad_norm_(net.parameters(), 1.0)
    opt.step()  # fault: any
    scaler.update()
    return loss.item()


for step in range(1, 221):
    rows = torch.randint(1024, (32,))
    value = train_step(x[rows], y[rows])
    if step % 55 == 0:
        print(f"step {step} loss {value:.4f} scale {scaler.get_scale():.0f}")
