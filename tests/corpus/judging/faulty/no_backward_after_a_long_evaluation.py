import torch
from torch import nn
from torch.nn import functional as F

torch.manual_seed(0)
table = nn.Embedding(10, 10)
optimizer = torch.optim.AdamW(table.parameters())
with torch.no_grad():
    print(sum(F.cross_entropy(table(ids), ids.roll(1)) for ids in torch.randint(10, (400, 8))))
for ids in torch.randint(10, (12, 8)):
    loss = F.cross_entropy(table(ids), ids.roll(1))
    optimizer.zero_grad()
    optimizer.step()  # fault: step-order
