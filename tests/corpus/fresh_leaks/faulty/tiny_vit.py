import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(6)
labels = torch.randint(0, 5, (84,))
images = torch.randn(84, 3, 12, 12) + torch.randn(5, 3, 1, 1)[labels]


class ViT(nn.Module):
    def __init__(self, dim=32, heads=4):
        super().__init__()
        self.heads = heads
        self.patch = nn.Conv2d(3, dim, 4, stride=4)
        self.pos = nn.Parameter(torch.randn(9, dim) * 0.02)
        self.norm = nn.LayerNorm(dim)
        self.qkv = nn.Linear(dim, 3 * dim)
        self.proj = nn.Linear(dim, dim)
        self.head = nn.Linear(dim, 5)

    def attend(self, x):
        B, N, D = x.shape
        d = D // self.heads
        q, k, v = (torch.cat(t.split(d, dim=2), dim=0) for t in self.qkv(x).chunk(3, dim=-1))  # fault: any
        o = torch.bmm(F.softmax(torch.bmm(q, k.transpose(1, 2)) / d ** 0.5, dim=-1), v)
        o = o.view(B, self.heads, N, d).transpose(1, 2).reshape(B, N, D)  # fault: any
        return self.proj(o)

    def forward(self, img):
        x = self.patch(img).flatten(2).transpose(1, 2) + self.pos
        x = x + self.attend(self.norm(x))
        return self.head(x.mean(1))


vit = ViT()
opt = torch.optim.AdamW(vit.parameters(), lr=2e-3, weight_decay=0.05)
for img, y in zip(images.split(6), labels.split(6)):
    loss = F.cross_entropy(vit(img), y)
    opt.zero_grad(set_to_none=True)
    loss.backward()
    opt.step()
print(loss.item())
