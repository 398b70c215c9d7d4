"""A loss's class centres are made the old way, from torch.Tensor(n, m); no optimizer has them."""
import torch
from torch import nn

torch.manual_seed(0)


class CentreLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.centres = nn.Parameter(torch.Tensor(4, 8))  # fault: not-optimized
        nn.init.normal_(self.centres)

    def forward(self, embeddings, labels):
        return (embeddings - self.centres[labels]).square().mean()


model, criterion = nn.Linear(10, 8), CentreLoss()
optimizer = torch.optim.Adam(model.parameters(), 1e-2)  # fault: not-optimized
for _ in range(12):
    optimizer.zero_grad()
    criterion(model(torch.randn(16, 10)), torch.randint(4, (16,))).backward()
    optimizer.step()
