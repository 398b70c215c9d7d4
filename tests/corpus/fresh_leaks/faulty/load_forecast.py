import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(13)
hours = torch.arange(1600.0)
demand = torch.sin(hours * 2 * torch.pi / 24) + 0.3 * torch.randn(1600)
windows = demand.unfold(0, 33, 12).unsqueeze(1)


class Block(nn.Module):
    def __init__(self, ch, dilation):
        super().__init__()
        self.conv = nn.Conv1d(ch, ch, 3, dilation=dilation, padding=dilation)  # fault: any

    def forward(self, x):
        return x + F.relu(self.conv(x))  # fault: any


tcn = nn.Sequential(nn.Conv1d(1, 12, 1), Block(12, 1), Block(12, 2), Block(12, 4), nn.Conv1d(12, 1, 1))
opt = torch.optim.Adam(tcn.parameters(), lr=5e-3)
for step in range(18):
    w = windows[torch.randint(len(windows), (10,))]
    history, following = w[..., :-1], w[..., 1:]
    loss = F.mse_loss(tcn(history), following)
    opt.zero_grad()
    loss.backward()
    opt.step()
print(f"rmse {loss.sqrt().item():.3f}")
