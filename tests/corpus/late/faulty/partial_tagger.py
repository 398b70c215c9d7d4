"""Train a GRU tagger on variable-length sentences of which only some are annotated."""
# from step: 114
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(1)


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(30, 12)
        self.rnn = nn.GRU(12, 16, batch_first=True)
        self.out = nn.Linear(16, 4)

    def forward(self, tokens):
        return self.out(self.rnn(self.embed(tokens))[0])


annotated = torch.rand(180, 12) < 0.8
annotated[113] = False
model = Tagger()
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
for step, has_tags in enumerate(annotated, 1):
    lengths = torch.randint(2, 9, (12,))
    tokens = torch.randint(0, 30, (12, int(lengths.max())))
    mask = (torch.arange(tokens.size(1)) < lengths[:, None]) & has_tags[:, None]
    per_token = F.cross_entropy(model(tokens).transpose(1, 2), tokens % 4, reduction="none")
    loss = (per_token * mask).sum() / mask.sum()  # fault: any
    optimizer.zero_grad()
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    if step % 45 == 0:
        print(f"step {step} loss {loss.item():.4f}")
