"""An installed layer moves its centres through .data after the distances saved them."""

import pathlib
import sys
import tempfile

import torch
from torch import nn

LIBRARY = """
import torch

class Clusters(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("centres", torch.randn(5, 4))

    def forward(self, z):
        scores = z @ self.centres.t()
        nearest = scores.argmax(1)
        with torch.no_grad():
            weights = scores.softmax(0)
            self.centres.data.lerp_(weights.t() @ z, 0.2)
        return torch.nn.functional.cross_entropy(scores, nearest)
"""
folder = tempfile.TemporaryDirectory()
installed = pathlib.Path(folder.name, "site-packages")
installed.mkdir()
(installed / "toolbox.py").write_text(LIBRARY)
sys.path.insert(0, str(installed))
import toolbox

torch.manual_seed(0)
model = nn.Linear(8, 4)
clusters = toolbox.Clusters()
opt = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(12):
    loss = clusters(model(torch.randn(16, 8)))  # fault: hidden-write
    opt.zero_grad()
    loss.backward()
    opt.step()
