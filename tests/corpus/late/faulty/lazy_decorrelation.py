"""Add a feature decorrelation penalty every fourth step after a warm-up."""
# from step: 100
import numpy as np
import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(0)
x = torch.randn(900, 12)
y = torch.sin(x @ torch.randn(12, 2) / 3)
body = nn.Sequential(nn.Linear(12, 32), nn.Mish(), nn.Linear(32, 8))
head = nn.Linear(8, 2)
opt = torch.optim.RAdam([*body.parameters(), *head.parameters()], lr=1e-2)


def redundancy(features):
    corr = torch.from_numpy(np.corrcoef(features.data.numpy().T)).float()  # fault: any
    return (corr - torch.from_numpy(np.eye(8, dtype="float32"))).pow(2).mean()


history = []
for step in range(1, 281):
    rows = torch.randint(900, (64,))
    features = body(x[rows])
    loss = F.mse_loss(head(features), y[rows])
    if step >= 100 and step % 4 == 0:
        loss = loss + 0.4 * redundancy(features)  # fault: any
    opt.zero_grad()
    loss.backward()
    opt.step()
    history.append(loss.data.numpy().copy())
print(f"loss {np.mean(history[-20:]):.4f}")
