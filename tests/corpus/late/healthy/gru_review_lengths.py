"""Classify padded reviews with a GRU after dropping stop words."""
import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(0)


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(40, 8, padding_idx=0)
        self.gru = nn.GRU(8, 16, batch_first=True)
        self.out = nn.Linear(16, 2)

    def forward(self, tokens):
        mask = (tokens > 0).float().unsqueeze(-1)
        states, _ = self.gru(self.embed(tokens))
        pooled = (states * mask).sum(1) / mask.sum(1).clamp(min=1)
        return self.out(pooled)


reviews = [torch.randint(4, 40, (n,)) for n in torch.randint(2, 7, (2560,)).tolist()]
reviews[1381] = torch.tensor([2, 1, 3])
model = Reader()
opt = torch.optim.AdamW(model.parameters(), lr=1e-2)
for start in range(0, len(reviews), 16):
    batch = [r[r > 3] for r in reviews[start:start + 16]]
    tokens = nn.utils.rnn.pad_sequence(batch, batch_first=True)
    labels = (tokens > 33).any(1).long()
    loss = F.cross_entropy(model(tokens), labels)
    opt.zero_grad()
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    opt.step()
print(f"loss {loss.item():.4f}")
