import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(16)
LEVELS = 16
wave = torch.sin(torch.rand(96, 1) * 6.28 + torch.arange(25) * (0.2 + 0.4 * torch.rand(96, 1)))
codes = ((wave + 0.1 * torch.randn_like(wave) + 1) / 2 * (LEVELS - 1)).round().clamp(0, LEVELS - 1).long()


class Prior(nn.Module):
    def __init__(self, ch=16):
        super().__init__()
        self.embed = nn.Embedding(LEVELS, ch)
        self.conv1 = nn.Conv1d(ch, 2 * ch, 2)
        self.norm = nn.GroupNorm(4, ch)  # fault: any
        self.conv2 = nn.Conv1d(ch, ch, 2, dilation=2)
        self.out = nn.Conv1d(ch, LEVELS, 1)

    def forward(self, x):
        h = self.embed(x).transpose(1, 2)
        h = F.glu(self.conv1(F.pad(h, (1, 0))), dim=1)
        h = self.norm(h)  # fault: any
        return self.out(h + F.gelu(self.conv2(F.pad(h, (2, 0)))))


prior = Prior()
opt = torch.optim.Adam(prior.parameters(), lr=5e-3)
sched = torch.optim.lr_scheduler.CosineAnnealingLR(opt, 16)
for clip in codes.split(6):
    loss = F.cross_entropy(prior(clip[:, :-1]), clip[:, 1:])
    opt.zero_grad()
    loss.backward()
    opt.step()
    sched.step()
print(f"{loss.item() / 0.6931:.2f} bits per sample")
