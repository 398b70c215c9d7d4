import torch
import torch.nn as nn

torch.manual_seed(43)
beats = torch.sin(torch.linspace(0, 12, 32) + 6.28 * torch.rand(64, 1, 1)) ** 5


class Denoiser(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = nn.Sequential(nn.Conv1d(1, 8, 4, stride=2, padding=1), nn.GroupNorm(2, 8), nn.SiLU())
        self.up = nn.Sequential(nn.ConvTranspose1d(8, 8, 4, stride=2, padding=1), nn.SiLU())
        self.out = nn.Conv1d(8, 1, 5, padding="same")

    def forward(self, signal):
        return signal - self.out(self.up(self.down(signal)))


model = Denoiser()
l1 = nn.SmoothL1Loss()
opt = torch.optim.Adam(model.parameters(), lr=3e-3)
for epoch in range(2):
    for clean in torch.utils.data.DataLoader(beats, batch_size=8, shuffle=True):
        loss = l1(model(clean + 0.2 * torch.randn_like(clean)), clean)
        opt.zero_grad()
        loss.backward()
        opt.step()
    print(epoch, loss.item())
