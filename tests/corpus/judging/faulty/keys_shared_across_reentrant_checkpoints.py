"""Two checkpointed attention layers; the second reuses the first one's keys."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

torch.manual_seed(0)
embed, key, query_a, query_b = (nn.Linear(8, 8, bias=False) for _ in range(4))
shared = {}


def first(h):
    shared["keys"] = key(h)  # fault: graph-cut
    return h + (query_a(h) @ shared["keys"].mT).softmax(-1) @ h


def second(h):
    return h + (query_b(h) @ shared["keys"].mT).softmax(-1) @ h  # fault: graph-cut


def run(x):
    h = embed(x)
    for layer in (first, second):
        h = checkpoint(layer, h, use_reentrant=True)  # fault: graph-cut
    return h


opt = torch.optim.Adam([m.weight for m in (embed, key, query_a, query_b)], lr=1e-3)
for step in range(15):
    x = torch.randn(8, 5, 8)
    loss = F.mse_loss(run(x), x.flip(1))
    opt.zero_grad()
    loss.backward()
    opt.step()
