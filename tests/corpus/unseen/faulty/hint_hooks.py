"""Distil a teacher into a student, matching hidden features captured by forward hooks."""
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(46)
teacher = nn.Sequential(nn.Linear(10, 16), nn.Tanh(), nn.Linear(16, 4)).requires_grad_(False)
student = nn.Sequential(nn.Linear(10, 16), nn.Tanh(), nn.Linear(16, 4))
optimizer = torch.optim.Adam(student.parameters(), lr=1e-2)
captured = {}


def capture(name):
    def hook(module, inputs, output):
        captured[name] = output.detach()  # fault: any

    return hook


teacher[1].register_forward_hook(capture("teacher"))
student[1].register_forward_hook(capture("student"))
for step in range(1, 25):
    x = torch.randn(48, 10)
    soft = F.kl_div(student(x).log_softmax(1), teacher(x).softmax(1), reduction="batchmean")
    hint = F.mse_loss(captured["student"], captured["teacher"])
    optimizer.zero_grad()
    (soft + hint).backward()
    optimizer.step()
    if step % 8 == 0:
        print(f"step {step} soft {soft.item():.4f} hint {hint.item():.4f}")
