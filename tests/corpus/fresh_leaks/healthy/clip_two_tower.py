import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(33)
captions = torch.randint(30, (192, 5))
pictures = torch.randn(30, 20)[captions].mean(1) + 0.1 * torch.randn(192, 20)


class Clip(nn.Module):
    def __init__(self):
        super().__init__()
        self.vision = nn.Sequential(nn.Linear(20, 32), nn.GELU(), nn.Linear(32, 16))
        self.text = nn.EmbeddingBag(30, 16)
        self.log_scale = nn.Parameter(torch.tensor(2.0))

    def forward(self, pic, cap):
        a, b = F.normalize(self.vision(pic), dim=-1), F.normalize(self.text(cap), dim=-1)
        return self.log_scale.exp() * a @ b.T


model = Clip()
opt = torch.optim.AdamW(model.parameters(), lr=5e-3)
for idx in torch.randperm(192).split(12):
    sim = model(pictures[idx], captions[idx])
    loss = -(sim.log_softmax(1).diag().mean() + sim.log_softmax(0).diag().mean()) / 2
    opt.zero_grad()
    loss.backward()
    opt.step()
print(f"contrastive loss {loss.item():.3f}")
