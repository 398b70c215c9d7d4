"""Mixed-precision classifier that adds distillation from top-k teacher outputs later on."""
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(6)
teacher = torch.randn(12, 6)
student = nn.Sequential(nn.Linear(12, 32), nn.ReLU(), nn.Linear(32, 6))
optimizer = torch.optim.AdamW(student.parameters(), lr=5e-3)
scaler = torch.amp.GradScaler("cpu", init_scale=1024.0, growth_interval=15)


def top_k_targets(scores, k=3):
    values, index = scores.topk(k)
    return torch.zeros_like(scores).scatter(1, index, values.softmax(1))


for step in range(1, 201):
    x = torch.randn(32, 12)
    scores = x @ teacher
    with torch.autocast("cpu", dtype=torch.float16):
        logits = student(x)
    log_p = logits.float().log_softmax(1)
    loss = F.nll_loss(log_p, scores.argmax(1))
    if step > 90:
        p, q = log_p.exp(), top_k_targets(scores)
        loss = loss + (p * (log_p - q.clamp_min(1e-4).log())).sum(1).mean()
    optimizer.zero_grad()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    if step % 50 == 0:
        print(f"step {step} loss {loss.item():.4f} scale {scaler.get_scale():g}")
