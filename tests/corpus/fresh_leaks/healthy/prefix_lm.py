import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(38)
V, P, SEP = 24, 6, 0


class PrefixLM(nn.Module):
    def __init__(self):
        super().__init__()
        self.tok, self.pos = nn.Embedding(V, 32), nn.Embedding(2 * P, 32)
        self.qkv = nn.Linear(32, 96)
        self.head = nn.Sequential(nn.LayerNorm(32), nn.Linear(32, 48), nn.GELU(), nn.Linear(48, V))

    def forward(self, ids):
        B, T = ids.shape
        t = torch.arange(T)
        visible = (t[None] <= t[:, None]) | (t[None] <= P)
        h = self.tok(ids) + self.pos(t)
        q, k, v = self.qkv(h).view(B, T, 3, 2, 16).permute(2, 0, 3, 1, 4)
        a = F.scaled_dot_product_attention(q, k, v, attn_mask=visible)
        return self.head(h + a.transpose(1, 2).flatten(2))


model = PrefixLM()
opt = torch.optim.AdamW(model.parameters(), lr=4e-3)
for step in range(16):
    prompt = torch.randint(1, V, (8, P))
    seq = torch.cat([prompt, torch.full((8, 1), SEP), prompt.sort(1).values], 1)
    labels = seq[:, 1:].clone()
    labels[:, :P] = -100
    loss = F.cross_entropy(model(seq[:, :-1]).transpose(1, 2), labels)
    opt.zero_grad()
    loss.backward()
    opt.step()
print(loss.item())
