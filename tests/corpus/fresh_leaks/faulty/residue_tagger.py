import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(20)
L = 16


def draw(n=8):
    attention_mask = torch.arange(L) < torch.randint(5, L + 1, (n, 1))
    residues = torch.randint(1, 21, (n, L)) * attention_mask
    return residues, attention_mask, (residues % 3).masked_fill(~attention_mask, -100)


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.pos = nn.Embedding(21, 24, padding_idx=0), nn.Embedding(L, 24)
        self.qkv = nn.Linear(24, 72)
        self.out = nn.Sequential(nn.LayerNorm(24), nn.Linear(24, 3))

    def forward(self, residues, attention_mask):
        h = self.embed(residues) + self.pos(torch.arange(residues.size(1)))
        q, k, v = self.qkv(h).chunk(3, -1)
        scores = q @ k.mT * 24 ** -0.5
        scores = scores * attention_mask[:, None, :]  # fault: note
        return self.out(h + scores.softmax(-1) @ v)  # fault: note


tagger = Tagger()
opt = torch.optim.AdamW(tagger.parameters(), lr=5e-3)
for step in range(16):
    residues, attention_mask, tags = draw()
    loss = F.cross_entropy(tagger(residues, attention_mask).flatten(0, 1), tags.flatten())
    opt.zero_grad()
    loss.backward()
    opt.step()
print(loss.item())
