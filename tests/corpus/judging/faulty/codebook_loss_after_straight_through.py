"""A vector-quantised autoencoder."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
encoder, decoder, codebook = nn.Linear(8, 4), nn.Linear(4, 8), nn.Embedding(16, 4)
opt = torch.optim.Adam([*encoder.parameters(), *decoder.parameters(), *codebook.parameters()], lr=1e-2)
for step in range(20):
    x = torch.randn(32, 8)
    z = encoder(x)
    codes = codebook(torch.cdist(z, codebook.weight).argmin(1))
    passed = z + (codes - z).detach()  # fault: graph-cut
    pull_codes = F.mse_loss(passed, z.detach())  # fault: graph-cut
    commit = F.mse_loss(z, passed.detach())
    loss = F.mse_loss(decoder(passed), x) + pull_codes + 0.25 * commit
    opt.zero_grad()
    loss.backward()
    opt.step()
