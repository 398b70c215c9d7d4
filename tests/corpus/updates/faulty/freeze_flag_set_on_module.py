"""Adapting a feature extractor under a classifier that should stay fixed."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
features, classifier = nn.Sequential(nn.Linear(8, 16), nn.ReLU()), nn.Linear(16, 3)
model = nn.Sequential(features, classifier)
before = classifier.weight.detach().clone()
classifier.requires_grad = False  # fault: no-update
opt = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], lr=1e-2)
for step in range(20):
    x = torch.randn(32, 8)
    loss = F.cross_entropy(model(x), x[:, :3].argmax(1))
    opt.zero_grad()
    loss.backward()
    opt.step()
