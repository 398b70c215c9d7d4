"""Accumulate micro-batches under a gradient scaler and clip before each update."""
import torch
from torch import nn

SEED = 37

torch.manual_seed(SEED)
ACCUMULATE = 3
rule = torch.randn(12, 4)
model = nn.Sequential(nn.Linear(12, 32), nn.ReLU(), nn.Linear(32, 4))
optimizer = torch.optim.SGD(model.parameters(), lr=0.2, momentum=0.9)
scaler = torch.amp.GradScaler("cpu", init_scale=4096.0)


def micro_batches(count):
    for _ in range(count):
        x = torch.randn(16, 12)
        yield x, (x @ rule).argmax(1)


for index, (x, y) in enumerate(micro_batches(60), 1):
    with torch.autocast("cpu", dtype=torch.float16):
        loss = nn.functional.cross_entropy(model(x), y)
    scaler.scale(loss / ACCUMULATE).backward()
    if index % ACCUMULATE == 0:
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    if index % 30 == 0:
        print(f"micro-batch {index} loss {loss.item():.4f}")
