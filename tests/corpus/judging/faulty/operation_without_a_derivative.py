"""Backward raises "derivative for ... is not implemented" and does not say which line is to blame."""

import torch
from torch import nn

torch.manual_seed(0)
model = nn.ModuleDict({"score": nn.Linear(8, 1), "head": nn.Linear(8, 2)})
x, labels = torch.randn(6, 8), torch.randint(2, (6,))
edges = (torch.rand(6, 6) < 0.5).nonzero().t()
opt = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(12):
    weight = model["score"](x[edges[0]] * x[edges[1]]).sigmoid().squeeze(1)
    adjacency = torch.sparse_coo_tensor(edges, weight, (6, 6))
    adjacency = adjacency._coalesced_(True)  # fault: autograd-error
    loss = nn.functional.cross_entropy(torch.sparse.mm(adjacency, model["head"](x)), labels)
    opt.zero_grad()
    loss.backward()
    opt.step()
