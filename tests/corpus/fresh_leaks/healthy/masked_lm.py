import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(37)
PAD, MASK, V, L = 0, 1, 40, 14
text = 2 + (torch.randint(V, (128, 1)) + torch.arange(L)) % (V - 2)
text[torch.arange(L) >= torch.randint(8, L + 1, (128, 1))] = PAD


def corrupt(ids):
    picked = (torch.rand(ids.shape) < 0.2) & (ids != PAD)
    dice = torch.rand(ids.shape)
    noisy = torch.where(picked & (dice < 0.8), MASK, ids)
    noisy = torch.where(picked & (dice > 0.9), torch.randint(2, V, ids.shape), noisy)
    return noisy, ids.masked_fill(~picked, -100)


class Bert(nn.Module):
    def __init__(self):
        super().__init__()
        self.tok, self.pos = nn.Embedding(V, 32, padding_idx=PAD), nn.Embedding(L, 32)
        self.layer = nn.TransformerEncoderLayer(32, 4, 64, batch_first=True)
        self.head = nn.Linear(32, V)

    def forward(self, ids):
        return self.head(self.layer(self.tok(ids) + self.pos.weight, src_key_padding_mask=ids == PAD))


bert = Bert()
opt = torch.optim.AdamW(bert.parameters(), lr=3e-3)
for rows in text.split(8):
    inputs, labels = corrupt(rows)
    loss = F.cross_entropy(bert(inputs).view(-1, V), labels.view(-1))
    opt.zero_grad()
    loss.backward()
    opt.step()
print(loss.item())
