"""Fit a top-1 mixture of experts with a per-expert balanced loss."""
# from step: 76
import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(0)
centers = 3 * torch.eye(4, 6)
domain = torch.randint(4, (75 * 64 + 3,))
inputs = centers[domain] + 0.5 * torch.randn(len(domain), 6)
targets = (inputs * torch.randn(4, 6)[domain]).sum(1, keepdim=True)
router = nn.Linear(6, 4)
experts = nn.ModuleList(nn.Linear(6, 1) for _ in range(4))
with torch.no_grad():
    router.weight.copy_(centers / 3)
opt = torch.optim.Adam([*router.parameters(), *experts.parameters()], lr=2e-2)

for epoch in range(3):
    for rows in torch.randperm(len(inputs)).split(64):
        x, y = inputs[rows], targets[rows]
        logits = router(x)
        weight, choice = logits.softmax(-1).max(-1)
        loss = F.cross_entropy(logits, domain[rows])
        for k, expert in enumerate(experts):
            mine = choice == k
            error = mine[:, None] * (weight[:, None] * expert(x) - y).pow(2)
            loss = loss + error.sum() * mine.sum().reciprocal()  # fault: any
        opt.zero_grad()
        loss.backward()
        opt.step()
    print(f"epoch {epoch} loss {loss.item():.4f}")
