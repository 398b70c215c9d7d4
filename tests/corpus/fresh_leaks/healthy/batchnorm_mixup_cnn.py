import torch
import torch.nn as nn
import torch.nn.functional as F
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(31)
labels = torch.randint(4, (96,))
images = torch.randn(96, 3, 8, 8) + torch.randn(4, 3, 1, 1)[labels]
loader = DataLoader(TensorDataset(images, labels), batch_size=12, shuffle=True)
net = nn.Sequential(
    nn.Conv2d(3, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8), nn.ReLU(),
    nn.Conv2d(8, 16, 3, stride=2, bias=False), nn.BatchNorm2d(16), nn.ReLU(),
    nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 4),
)
opt = torch.optim.SGD(net.parameters(), lr=0.05, momentum=0.9)
beta = torch.distributions.Beta(1.0, 1.0)
for epoch in range(2):
    for x, y in loader:
        lam, partner = beta.sample().item(), torch.randperm(len(x))
        logits = net(lam * x + (1 - lam) * x[partner])
        loss = lam * F.cross_entropy(logits, y) + (1 - lam) * F.cross_entropy(logits, y[partner])
        opt.zero_grad()
        loss.backward()
        opt.step()
    print(epoch, loss.item())
