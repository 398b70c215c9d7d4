"""An adapter model prepared for gradient checkpointing."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
embed, head = nn.Embedding(20, 8), nn.Linear(8, 20)
adapter = nn.Sequential(nn.Linear(8, 2, bias=False), nn.Linear(2, 8, bias=False))
nn.init.zeros_(adapter[1].weight)
model = nn.ModuleDict({"embed": embed, "adapter": adapter, "head": head})
opt = torch.optim.AdamW(adapter.parameters(), lr=1e-2)  # fault: no-update


def prepare(net):
    for name, p in net.named_parameters():
        p.requires_grad = False  # fault: no-update
    net["embed"].register_forward_hook(lambda module, args, out: out.requires_grad_(True))


prepare(model)  # fault: no-update
for step in range(20):
    tokens = torch.randint(20, (32,))
    h = embed(tokens)
    loss = F.cross_entropy(head(h + adapter(h)), (tokens + 1) % 20)
    opt.zero_grad()
    loss.backward()
    opt.step()
