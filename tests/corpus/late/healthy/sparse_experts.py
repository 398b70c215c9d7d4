"""A mixture of experts that moves from dense mixing to top-1 routing."""
import torch
from torch import nn

torch.manual_seed(15)
maps = torch.randn(2, 8, 3)


class Mixture(nn.Module):
    def __init__(self, experts=5):
        super().__init__()
        self.router = nn.Linear(8, experts)
        self.experts = nn.ModuleList(nn.Linear(8, 3) for _ in range(experts))

    def forward(self, x, dense):
        gates = self.router(x).softmax(1)
        if dense:
            return sum(gates[:, i, None] * expert(x) for i, expert in enumerate(self.experts))
        choice = gates.argmax(1)
        out = x.new_zeros(len(x), 3)
        for i in choice.unique().tolist():
            rows = choice == i
            out[rows] = self.experts[i](x[rows]) * gates[rows, i, None]
        return out


model = Mixture()
optimizer = torch.optim.Adam(model.parameters(), lr=2e-2)
for step in range(1, 211):
    x = torch.randn(16, 8)
    y = torch.where(x[:, :1] > 0, x @ maps[0], x @ maps[1])
    loss = nn.functional.mse_loss(model(x, dense=step <= 90), y)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if step % 70 == 0:
        print(f"step {step} loss {loss.item():.4f}")
