"""The prototypes are meant to be learnt, and the optimizer was never given them."""
import torch

torch.manual_seed(0)
model = torch.nn.Linear(4, 3)
prototypes = torch.randn(5, 3).requires_grad_()  # fault: not-optimized
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)  # fault: not-optimized
for _ in range(12):
    x, y = torch.randn(8, 4), torch.randint(5, (8,))
    logits = -torch.cdist(model(x), prototypes)
    optimizer.zero_grad()
    torch.nn.functional.cross_entropy(logits, y).backward()
    optimizer.step()
print(prototypes[0].tolist())
