"""Fine-tune a classifier with a penalty that keeps it near its starting weights."""
import torch
from torch import nn

torch.manual_seed(49)
rule = torch.randn(9, 3)
model = nn.Sequential(nn.Linear(9, 20), nn.ReLU(), nn.Linear(20, 3))


class Anchor:
    def __init__(self, module, strength):
        self.net, self.strength = module, strength
        self.start = dict(module.state_dict())  # fault: any

    def __call__(self):
        named = self.net.named_parameters()
        gaps = [(p - self.start[k]).pow(2).sum() for k, p in named]  # fault: any
        return self.strength * torch.stack(gaps).sum()


anchor = Anchor(model, strength=0.05)
optimizer = torch.optim.RAdam(model.parameters(), lr=5e-2)
for step in range(1, 25):
    x = torch.randn(48, 9)
    task = nn.functional.cross_entropy(model(x), (x @ rule).argmax(1))
    penalty = anchor()
    optimizer.zero_grad()
    (task + penalty).backward()
    optimizer.step()
    if step % 8 == 0:
        print(f"step {step} task {task.item():.4f} penalty {penalty.item():.5f}")
