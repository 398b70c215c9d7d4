import torch
import torch.nn as nn
import torch.nn.functional as F
from torch.nn.utils.rnn import pad_sequence

torch.manual_seed(44)
PAD, BOS, EOS, V = 0, 1, 2, 25


def make_batch(n=6):
    src = [torch.randint(3, V, (int(k),)) for k in torch.randint(3, 9, (n,))]
    tgt = [torch.cat([torch.tensor([BOS]), s.flip(0), torch.tensor([EOS])]) for s in src]
    return pad_sequence(src), pad_sequence(tgt)


class Seq2Seq(nn.Module):
    def __init__(self):
        super().__init__()
        self.emb, self.pos = nn.Embedding(V, 24), nn.Parameter(0.1 * torch.randn(12, 1, 24))
        self.enc = nn.TransformerEncoderLayer(24, 2, 48)
        self.dec = nn.TransformerDecoderLayer(24, 2, 48)
        self.generator = nn.Linear(24, V)

    def forward(self, src, tgt):
        src_pad = src.eq(PAD).T
        memory = self.enc(self.emb(src) + self.pos[:len(src)], src_key_padding_mask=src_pad)
        future = torch.ones(len(tgt), len(tgt), dtype=torch.bool).triu(1)
        h = self.dec(self.emb(tgt) + self.pos[:len(tgt)], memory, tgt_mask=future, memory_key_padding_mask=src_pad)
        return self.generator(h)


model = Seq2Seq()
opt = torch.optim.Adam(model.parameters(), lr=2e-3)
for step in range(14):
    src, tgt = make_batch()
    loss = F.cross_entropy(model(src, tgt[:-1]).flatten(0, 1), tgt[1:].flatten(), ignore_index=PAD, label_smoothing=0.1)
    opt.zero_grad()
    loss.backward()
    opt.step()
print(loss.item())
