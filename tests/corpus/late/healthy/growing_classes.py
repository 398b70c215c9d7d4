"""Class-incremental training: the output layer is widened when new classes arrive."""
import torch
from torch import nn

torch.manual_seed(10)
prototypes = torch.randn(8, 16)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(16, 24), nn.LayerNorm(24), nn.ReLU())
        self.head = nn.Linear(24, 4)

    def forward(self, x):
        return self.head(self.body(x))

    @torch.no_grad()
    def widen(self, classes):
        old, new = self.head, nn.Linear(24, classes)
        new.weight[: old.out_features] = old.weight
        new.bias[: old.out_features] = old.bias
        self.head = new


net = Net()
optimizer = torch.optim.AdamW(net.parameters(), lr=3e-3)
for classes in (4, 8):
    if classes > net.head.out_features:
        net.widen(classes)
        optimizer.add_param_group({"params": net.head.parameters()})
    for _ in range(100):
        y = torch.randint(0, classes, (32,))
        loss = nn.functional.cross_entropy(net(prototypes[y] + torch.randn(32, 16)), y)
        net.zero_grad()
        loss.backward()
        optimizer.step()
    print(f"{classes} classes, loss {loss.item():.4f}")
