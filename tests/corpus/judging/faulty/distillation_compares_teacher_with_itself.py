"""Knowledge distillation with a soft and a hard term."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
teacher = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 4)).requires_grad_(False)
student = nn.Linear(8, 4)
opt = torch.optim.Adam(student.parameters(), lr=1e-2)
for step in range(20):
    x = torch.randn(32, 8)
    with torch.no_grad():
        large = teacher(x)
    small = student(x)
    wanted = F.log_softmax(large / 2, -1)
    given = F.log_softmax(large / 2, -1)  # fault: dropped-loss
    soft = F.kl_div(given, wanted, log_target=True, reduction="batchmean")  # fault: dropped-loss
    loss = 4 * soft + 0.5 * F.cross_entropy(small, x[:, :4].argmax(1))  # fault: dropped-loss
    opt.zero_grad()
    loss.backward()
    opt.step()
