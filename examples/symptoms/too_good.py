"""A language model whose attention has no causal mask."""

import torch
from torch import nn
from torch.nn import functional as F

torch.manual_seed(0)
embed, head = nn.Embedding(50, 16), nn.Linear(16, 50)
block = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
optimizer = torch.optim.Adam(nn.ModuleList([embed, block, head]).parameters())
for text in torch.randint(50, (1000, 8, 13)):
    hidden = block(embed(text[:, :-1]))
    optimizer.zero_grad()
    F.cross_entropy(head(hidden).mT, text[:, 1:]).backward()
    optimizer.step()
