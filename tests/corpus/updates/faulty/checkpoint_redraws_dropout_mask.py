"""A checkpointed block that contains dropout."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

torch.manual_seed(0)
stem, head = nn.Linear(8, 16), nn.Linear(16, 3)
block = nn.Sequential(nn.Linear(16, 16), nn.GELU(), nn.Dropout(0.3), nn.Linear(16, 16))


def run_block(h):
    return checkpoint(block, h, use_reentrant=False, preserve_rng_state=False)  # fault: wrong-backward


opt = torch.optim.Adam([*stem.parameters(), *block.parameters(), *head.parameters()], lr=1e-2)
for step in range(20):
    x = torch.randn(32, 8)
    loss = F.cross_entropy(head(run_block(stem(x))), x[:, :3].argmax(1))
    opt.zero_grad()
    loss.backward()
    opt.step()
