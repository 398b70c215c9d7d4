"""Embeddings are cached without a graph and replayed; the score between them goes through NumPy."""
import torch
from torch import nn

torch.manual_seed(0)
model = nn.Linear(6, 4)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for _ in range(12):
    x = torch.randn(2, 8, 6)
    with torch.no_grad():
        cached = model(x)
    cached.requires_grad_()
    scores = torch.tensor(cached[0].detach().numpy() @ cached[1].detach().numpy().T, requires_grad=True)  # fault: graph-cut
    optimizer.zero_grad()
    nn.functional.cross_entropy(scores, torch.arange(8)).backward()
    if cached.grad is not None:
        for part, gradient in zip(x, cached.grad):
            model(part).backward(gradient)
    optimizer.step()
