"""A contrastive head that keeps a reference to the encoder it scores."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class Bilinear(nn.Module):
    def __init__(self, encoder):
        super().__init__()
        self.encoder, self.mix = encoder, nn.Parameter(torch.eye(4))

    def forward(self, a, b):
        return self.encoder(a) @ self.mix @ self.encoder(b).T


encoder = nn.Linear(8, 4, bias=False)
scorer = Bilinear(encoder)
encoder_opt = torch.optim.SGD(encoder.parameters(), lr=0.05)
head_opt = torch.optim.SGD(scorer.parameters(), lr=0.05)  # fault: double-update
for step in range(20):
    x = torch.randn(16, 8)
    loss = F.cross_entropy(scorer(x, x + 0.1 * torch.randn_like(x)), torch.arange(16))
    encoder_opt.zero_grad()
    head_opt.zero_grad()
    loss.backward()
    encoder_opt.step()
    head_opt.step()  # fault: double-update
