import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(45)
LOOKBACK, HORIZON = 24, 6
t = torch.arange(900.0)[:, None]
series = torch.sin(t / torch.tensor([3.0, 5.0, 8.0])) + 0.002 * t + 0.1 * torch.randn(900, 3)


class DLinear(nn.Module):
    def __init__(self):
        super().__init__()
        self.trend, self.season = nn.Linear(LOOKBACK, HORIZON), nn.Linear(LOOKBACK, HORIZON)

    def forward(self, past):
        mean, std = past.mean(1, keepdim=True), past.std(1, keepdim=True) + 1e-5
        x = ((past - mean) / std).permute(0, 2, 1)
        smooth = F.avg_pool1d(F.pad(x, (2, 2), mode="replicate"), 5, stride=1)
        return (self.trend(smooth) + self.season(x - smooth)).permute(0, 2, 1) * std + mean


model = DLinear()
opt = torch.optim.Adam(model.parameters(), lr=1e-2)
for step in range(16):
    w = torch.stack([series[s:s + LOOKBACK + HORIZON] for s in range(step * 48, step * 48 + 48, 4)])
    loss = F.l1_loss(model(w[:, :LOOKBACK]), w[:, LOOKBACK:])
    opt.zero_grad()
    loss.backward()
    opt.step()
print("mae", loss.item())
