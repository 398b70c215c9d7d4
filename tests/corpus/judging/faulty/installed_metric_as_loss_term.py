"""An installed metric, computed under no_grad, is added to the loss as if it were one."""
import pathlib
import sys
import tempfile

import torch
from torch import nn

folder = pathlib.Path(tempfile.mkdtemp(), "site-packages")
folder.mkdir()
(folder / "overlap.py").write_text(
    "import torch\n"
    "def dice_loss(p, y):\n"
    "    return 1 - 2 * (p * y).sum() / (p + y).sum()\n"
    "def dice_metric(p, y):\n"
    "    with torch.no_grad():\n"
    "        return 2 * (p * y).sum() / (p + y).sum()\n"
)
sys.path.insert(0, str(folder))
import overlap

torch.manual_seed(0)
model = nn.Conv2d(1, 1, 3, padding=1)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for _ in range(12):
    x = torch.rand(2, 1, 8, 8)
    p, y = model(x).sigmoid(), x.round()
    dice = 1 - overlap.dice_metric(p, y)  # fault: graph-cut
    optimizer.zero_grad()
    (nn.functional.binary_cross_entropy(p, y) + dice).backward()
    optimizer.step()
