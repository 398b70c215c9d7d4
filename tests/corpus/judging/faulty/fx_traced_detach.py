"""The model is rewritten by torch.fx before training; its forward detaches the body's output."""
import torch
from torch import nn

torch.manual_seed(0)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Linear(6, 8), nn.Linear(8, 1)

    def forward(self, x):
        x = self.body(x).relu().detach()  # fault: graph-cut
        return self.head(x)


model = torch.fx.symbolic_trace(Net())
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for _ in range(12):
    optimizer.zero_grad()
    (model(torch.randn(16, 6)) - 1).square().mean().backward()
    optimizer.step()
