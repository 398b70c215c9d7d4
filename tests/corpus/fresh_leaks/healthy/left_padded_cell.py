import torch
import torch.nn as nn

torch.manual_seed(48)
V, L = 28, 10
keep = torch.arange(L) >= torch.randint(0, 7, (112, 1))
clicks = (1 + (torch.randint(V, (112, 1)) + torch.randint(1, 3, (112, L)).cumsum(1)) % (V - 1)) * keep


class ClickModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.emb, self.cell, self.out = nn.Embedding(V, 12), nn.GRUCell(12, 20), nn.Linear(20, V)

    def forward(self, items):
        h, states = torch.zeros(len(items), 20), []
        for item in items.unbind(1):
            states.append(h)
            h = torch.where(item[:, None] > 0, self.cell(self.emb(item), h), h)
        return self.out(torch.stack(states, 1))


model = ClickModel()
opt = torch.optim.Adam(model.parameters(), lr=1e-2)
for items in clicks.split(8):
    per_click = nn.functional.cross_entropy(model(items).transpose(1, 2), items, reduction="none")
    real = (items > 0).float()
    loss = (per_click * real).sum() / real.sum()
    opt.zero_grad()
    loss.backward()
    opt.step()
print(loss.item())
