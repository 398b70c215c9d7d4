import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(47)
V, T, EOS = 36, 18, 0


class PackedLM(nn.Module):
    def __init__(self):
        super().__init__()
        self.tok, self.pos = nn.Embedding(V, 24), nn.Embedding(T, 24)
        self.qkv = nn.Linear(24, 72)
        self.head = nn.Sequential(nn.LayerNorm(24), nn.Linear(24, V))

    def forward(self, input_ids, position_ids):
        doc = (position_ids == 0).cumsum(1)
        allowed = (doc[:, :, None] == doc[:, None, :]).tril()
        h = self.tok(input_ids) + self.pos(position_ids)
        q, k, v = self.qkv(h).chunk(3, -1)
        weights = (q @ k.mT / 24 ** 0.5).masked_fill(~allowed, float("-inf")).softmax(-1)
        return self.head(h + weights @ v)


def pack():
    docs = [F.pad(1 + (torch.randint(V, ()) + torch.arange(n)) % (V - 1), (0, 1), value=EOS)
            for n in torch.randint(4, 8, (4,)).tolist()]
    return torch.stack([torch.cat(docs)[:T], torch.cat([torch.arange(len(d)) for d in docs])[:T]])


model = PackedLM()
opt = torch.optim.AdamW(model.parameters(), lr=4e-3)
for step in range(15):
    ids, positions = torch.stack([pack() for _ in range(6)]).unbind(1)
    labels = ids.masked_fill(positions == 0, -100).roll(-1, dims=1)
    loss = F.cross_entropy(model(ids, positions).flatten(0, 1), labels.flatten())
    opt.zero_grad()
    loss.backward()
    opt.step()
print(loss.item())
