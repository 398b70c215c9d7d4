import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(46)
AHEAD = 2
flow = torch.sin(0.3 * torch.arange(30) + 6.28 * torch.rand(126, 1, 1)) + 0.1 * torch.randn(126, 1, 30)


class TemporalBlock(nn.Module):
    def __init__(self, ch, dilation):
        super().__init__()
        self.conv = nn.Conv1d(ch, ch, 3, padding=2 * dilation, dilation=dilation)
        self.norm = nn.LayerNorm(ch)

    def forward(self, x):
        h = self.conv(x)[..., :x.size(-1)]
        return x + F.relu(self.norm(h.transpose(1, 2)).transpose(1, 2))


net = nn.Sequential(nn.Conv1d(1, 10, 1), TemporalBlock(10, 1), TemporalBlock(10, 2), nn.Conv1d(10, 1, 1))
opt = torch.optim.Adam(net.parameters(), lr=5e-3)
for x in flow.split(9):
    two_steps_ahead = net(x)
    loss = (two_steps_ahead[..., :-AHEAD] - x[..., AHEAD:]).pow(2).mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
print(loss.item())
