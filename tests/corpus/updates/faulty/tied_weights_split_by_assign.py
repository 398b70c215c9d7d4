"""A language model with tied embeddings, loaded from a checkpoint."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


def build():
    net = nn.Sequential(nn.Embedding(20, 8), nn.Linear(8, 8), nn.Linear(8, 20, bias=False))
    net[2].weight = net[0].weight
    return net


saved = build().state_dict()
with torch.device("meta"):
    model = build()
model.load_state_dict(saved, assign=True)  # fault: double-update
opt = torch.optim.AdamW(model.parameters(), lr=1e-2, weight_decay=0.1)  # fault: double-update
for step in range(20):
    tokens = torch.randint(20, (32,))
    loss = F.cross_entropy(model(tokens), (tokens + 1) % 20)
    opt.zero_grad()
    loss.backward()
    opt.step()
