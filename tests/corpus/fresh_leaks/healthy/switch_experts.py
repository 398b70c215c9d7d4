import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(39)
X = torch.randn(384, 12)
Y = (X @ torch.randn(12, 5)).argmax(1)


class Switch(nn.Module):
    def __init__(self, dim=16, n=4):
        super().__init__()
        self.inp, self.router, self.head = nn.Linear(12, dim), nn.Linear(dim, n), nn.Linear(dim, 5)
        self.experts = nn.ModuleList(nn.Sequential(nn.Linear(dim, 24), nn.ReLU(), nn.Linear(24, dim)) for _ in range(n))

    def forward(self, x):
        h = self.inp(x)
        probs = self.router(h).softmax(-1)
        gate, choice = probs.max(-1)
        n = len(self.experts)
        capacity = len(x) // n
        update = torch.zeros_like(h)
        for e, expert in enumerate(self.experts):
            rows = (choice == e).nonzero().flatten()
            rows = rows[gate[rows].argsort(descending=True)[:capacity]]
            update = update.index_add(0, rows, gate[rows, None] * expert(h[rows]))
        balance = n * (F.one_hot(choice, n).float().mean(0) * probs.mean(0)).sum()
        return self.head(h + update), balance


model = Switch()
opt = torch.optim.Adam(model.parameters(), lr=1e-2)
for x, y in zip(X.split(24), Y.split(24)):
    logits, balance = model(x)
    loss = F.cross_entropy(logits, y) + 0.01 * balance
    opt.zero_grad()
    loss.backward()
    opt.step()
print(loss.item())
