"""Train two task heads on one trunk, with an optimizer for each task."""
import torch
import torch.nn.functional as F
from torch import nn

SEED = 38

torch.manual_seed(SEED)
trunk = nn.Sequential(nn.Linear(8, 24), nn.Tanh())
classifier = nn.Sequential(trunk, nn.Linear(24, 2))
regressor = nn.Sequential(trunk, nn.Linear(24, 1))
optimizers = [
    torch.optim.SGD(classifier.parameters(), lr=0.05, momentum=0.5),  # fault: any
    torch.optim.SGD(regressor.parameters(), lr=0.05, momentum=0.5),  # fault: any
]


def joint_loss(x):
    label, amount = (x[:, 0] > x[:, 1]).long(), x[:, 2:5].sum(1, keepdim=True)
    return F.cross_entropy(classifier(x), label) + F.mse_loss(regressor(x), amount)


for step in range(1, 15):
    for optimizer in optimizers:
        optimizer.zero_grad()
    loss = joint_loss(torch.randn(48, 8))
    loss.backward()
    for optimizer in optimizers:
        optimizer.step()  # fault: any
    if step % 7 == 0:
        print(f"step {step} loss {loss.item():.4f}")
