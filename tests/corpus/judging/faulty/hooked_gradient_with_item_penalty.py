"""Hooks collect per-sample gradients, which replace .grad; a penalty is added as a plain number."""
import torch
from torch import nn

torch.manual_seed(0)
model = nn.Linear(8, 2, bias=False)
optimizer = torch.optim.SGD(model.parameters(), 0.05)
for _ in range(12):
    optimizer.zero_grad()
    x, seen = torch.randn(16, 8), []
    out = model(x)
    out.register_hook(seen.append)
    penalty = out.square().mean().item()  # fault: graph-cut
    loss = nn.functional.cross_entropy(out, torch.randint(2, (16,))) + 0.1 * penalty
    loss.backward()
    each = torch.einsum("no,ni->noi", seen[0], x)
    scale = (0.2 / each.flatten(1).norm(dim=1)).clamp(max=1)
    model.weight.grad = torch.einsum("n,noi->oi", scale, each)
    optimizer.step()
