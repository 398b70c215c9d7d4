"""The user's feature extractor sits inside an installed package's policy; its norm's result is dropped."""
import pathlib
import sys
import tempfile

import torch
from torch import nn

folder = pathlib.Path(tempfile.mkdtemp(), "site-packages")
folder.mkdir()
(folder / "policies.py").write_text("import torch\nclass Policy(torch.nn.Sequential):\n    pass\n")
sys.path.insert(0, str(folder))
from policies import Policy

torch.manual_seed(0)


class Features(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(4, 8), nn.LayerNorm(8)

    def forward(self, x):
        x = self.linear(x)
        self.norm(x)  # fault: unused-parameter
        return x.relu()


model = Policy(Features(), nn.Linear(8, 2))
optimizer = torch.optim.Adam(model.parameters(), 1e-2)
for _ in range(12):
    optimizer.zero_grad()
    nn.functional.cross_entropy(model(torch.randn(16, 4)), torch.randint(2, (16,))).backward()
    optimizer.step()
