import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(7)
shoppers = torch.randn(128, 6)
offers = torch.randn(128, 5, 6)
chosen = torch.einsum("bd,bkd->bk", shoppers, offers).argmax(1)


class Ranker(nn.Module):
    def __init__(self):
        super().__init__()
        self.shopper = nn.Linear(6, 16)
        self.offer = nn.Linear(6, 16)
        self.mlp = nn.Sequential(nn.Linear(48, 24), nn.ReLU(), nn.Linear(24, 1, bias=False))

    def forward(self, shopper, slate):
        n, k, _ = slate.shape
        o = self.offer(slate.reshape(n * k, -1))
        s = self.shopper(shopper).repeat(k, 1)  # fault: any
        return self.mlp(torch.cat([s, o, s * o], dim=1)).view(n, k)


ranker = Ranker()
optimizer = torch.optim.Adam(ranker.parameters(), lr=1e-2)
for epoch in range(2):
    for start in range(0, 128, 16):
        rows = slice(start, start + 16)
        loss = F.cross_entropy(ranker(shoppers[rows], offers[rows]), chosen[rows])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    print(f"epoch {epoch} loss {loss:.3f}")
