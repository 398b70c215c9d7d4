"""Train a small classifier with a hand-written linear warm-up."""
import torch
from torch import nn

SEED = 30

torch.manual_seed(SEED)
BASE_LR, WARMUP = 0.2, 5
x = torch.randn(384, 8)
y = (x @ torch.randn(8, 3)).argmax(1)
model = nn.Sequential(nn.Linear(8, 24), nn.ReLU(), nn.Linear(24, 3))
optimizer = torch.optim.SGD(model.parameters(), lr=BASE_LR, momentum=0.9)


def warm_up(step):
    for group in optimizer.param_groups:
        group["lr"] = group["lr"] * min(1.0, step / WARMUP)  # fault: any


@torch.no_grad()
def full_loss():
    return nn.functional.cross_entropy(model(x), y).item()


print(f"before {full_loss():.4f}")
for step, (inputs, labels) in enumerate(zip(x.split(16), y.split(16))):
    warm_up(step)
    optimizer.zero_grad()
    nn.functional.cross_entropy(model(inputs), labels).backward()
    optimizer.step()
print(f"after {full_loss():.4f}")
