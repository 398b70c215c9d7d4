import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(35)
N = 48
topic = torch.randint(3, (N,))
features = torch.randn(N, 10) + torch.randn(3, 10)[topic]
links = torch.rand(N, N) < torch.where(topic[:, None] == topic, 0.15, 0.01)
adj = (links | links.T | torch.eye(N, dtype=torch.bool)).float()
scale = adj.sum(1).rsqrt()
adj = scale[:, None] * adj * scale
train_mask = torch.rand(N) < 0.6


class GCN(nn.Module):
    def __init__(self):
        super().__init__()
        self.w1, self.w2 = nn.Linear(10, 16), nn.Linear(16, 3)

    def forward(self, x, a):
        x = F.dropout(F.relu(a @ self.w1(x)), 0.2, self.training)
        return a @ self.w2(x)


gcn = GCN()
opt = torch.optim.Adam(gcn.parameters(), lr=0.01, weight_decay=5e-4)
for epoch in range(20):
    opt.zero_grad()
    loss = F.cross_entropy(gcn(features, adj)[train_mask], topic[train_mask])
    loss.backward()
    opt.step()
gcn.eval()
with torch.no_grad():
    print("held-out accuracy", (gcn(features, adj).argmax(1) == topic)[~train_mask].float().mean().item())
