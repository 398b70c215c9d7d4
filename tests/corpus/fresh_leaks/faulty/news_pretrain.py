import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(14)
V, T, EOS = 40, 20, 0


def make_row():
    ids, pos = [], []
    while len(ids) <= T:
        n = int(torch.randint(4, 9, ()))
        ids += (1 + (torch.randint(V, ()) + torch.arange(n)) % (V - 1)).tolist() + [EOS]
        pos += range(n + 1)
    return torch.tensor([ids[:T + 1], pos[:T + 1]])


class LM(nn.Module):
    def __init__(self):
        super().__init__()
        self.tok, self.pos = nn.Embedding(V, 32), nn.Embedding(T, 32)
        self.attn = nn.MultiheadAttention(32, 4, batch_first=True)  # fault: any
        self.head = nn.Sequential(nn.LayerNorm(32), nn.Linear(32, V))

    def forward(self, input_ids, position_ids):
        h = self.tok(input_ids) + self.pos(position_ids)
        mask = torch.ones(T, T, dtype=torch.bool).triu(1)  # fault: any
        a, _ = self.attn(h, h, h, attn_mask=mask, need_weights=False)  # fault: any
        return self.head(h + a)


model = LM()
opt = torch.optim.AdamW(model.parameters(), lr=3e-3)
for step in range(15):
    ids, position_ids = torch.stack([make_row() for _ in range(6)]).unbind(1)
    labels = ids[:, 1:].masked_fill(position_ids[:, 1:] == 0, -100)
    loss = F.cross_entropy(model(ids[:, :-1], position_ids[:, :-1]).transpose(1, 2), labels)
    opt.zero_grad()
    loss.backward()
    opt.step()
print(loss.item())
