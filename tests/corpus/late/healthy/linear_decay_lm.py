"""Train a one-block transformer to reverse sequences, with warm-up and linear decay."""
import torch
from torch import nn

torch.manual_seed(18)
EPOCHS, BATCHES, WARMUP = 4, 50, 10


class Reverser(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(10, 16)
        self.position = nn.Parameter(torch.randn(5, 16))
        self.block = nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0, batch_first=True)
        self.out = nn.Linear(16, 10)

    def forward(self, tokens):
        return self.out(self.block(self.embed(tokens) + self.position))


def factor(step):
    total = EPOCHS * BATCHES - 1
    return min((step + 1) / WARMUP, max(0.0, (total - step) / (total - WARMUP)))


model = Reverser()
optimizer = torch.optim.AdamW(model.parameters(), lr=8e-3)
scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, factor)
for epoch in range(EPOCHS):
    for tokens in torch.randint(0, 10, (BATCHES, 16, 5)):
        loss = nn.functional.cross_entropy(model(tokens).transpose(1, 2), tokens.flip(1))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        scheduler.step()
    print(f"epoch {epoch} loss {loss.item():.4f}")
