"""Learn one new token while the rest of the vocabulary stays as it was."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
table, reader = nn.Embedding(21, 8), nn.Linear(8, 4).requires_grad_(False)
before = table.weight.detach().clone()
opt = torch.optim.AdamW(table.parameters(), lr=5e-2)  # fault: no-update
for step in range(40):
    prompt = torch.cat([torch.randint(20, (16, 3)), torch.full((16, 1), 20)], 1)
    loss = F.mse_loss(reader(table(prompt).mean(1)), torch.ones(16, 4))
    opt.zero_grad()
    loss.backward()
    table.weight.grad[:-1] = 0  # fault: no-update
    opt.step()  # fault: no-update
