"""An installed loss floors a negative score at zero: the loss stays 1.0 and no weight ever moves."""

import pathlib
import sys
import tempfile

import torch
from torch import nn

LIBRARY = """
import torch

def agreement_loss(a, b):
    score = torch.cosine_similarity(a.flatten(), b.flatten(), dim=0)
    return 1 - score.relu()
"""
folder = tempfile.TemporaryDirectory()
installed = pathlib.Path(folder.name, "site-packages")
installed.mkdir()
(installed / "toolbox.py").write_text(LIBRARY)
sys.path.insert(0, str(installed))
import toolbox

torch.manual_seed(0)
model = nn.Linear(8, 8)
with torch.no_grad():
    model.weight -= torch.eye(8)
opt = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(12):
    x = torch.randn(16, 8)
    loss = toolbox.agreement_loss(model(x), x)  # fault: zero-gradient
    opt.zero_grad()
    loss.backward()
    opt.step()
