import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(49)
glyphs = (F.avg_pool2d(torch.randn(112, 1, 10, 10), 3, stride=1) > 0).float()


class MaskedConv(nn.Conv2d):
    def __init__(self, c_in, c_out, k, centre):
        super().__init__(c_in, c_out, k, padding=k // 2)
        self.register_buffer("mask", (torch.arange(k * k) < k * k // 2 + centre).float().view(k, k))

    def forward(self, x):
        return F.conv2d(x, self.weight * self.mask, self.bias, padding=self.padding)


model = nn.Sequential(MaskedConv(1, 12, 5, False), nn.ReLU(), MaskedConv(12, 12, 3, True), nn.ReLU(), nn.Conv2d(12, 1, 1))
opt = torch.optim.Adam(model.parameters(), lr=1e-2)
for step, x in enumerate(glyphs.split(8)):
    loss = F.binary_cross_entropy_with_logits(model(x), x)
    opt.zero_grad()
    loss.backward()
    opt.step()
    if step % 4 == 0:
        print(f"step {step}: {loss.item():.3f} nats per pixel")
