import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(12)
VOCAB, CTX = 32, 12
stream = torch.randint(1, 3, (2000,)).cumsum(0) % VOCAB


def batches(n):
    for _ in range(n):
        window = stream[torch.randint(len(stream) - CTX - 1, (8, 1)) + torch.arange(CTX + 1)]
        yield window[:, :-1], window[:, 1:]  # fault: any


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.tok, self.pos = nn.Embedding(VOCAB, 32), nn.Embedding(CTX, 32)
        self.block = nn.TransformerEncoderLayer(32, 2, 64, dropout=0.0, batch_first=True, norm_first=True)
        self.head = nn.Linear(32, VOCAB)

    def forward(self, input_ids, labels):
        n = input_ids.size(1)
        mask = nn.Transformer.generate_square_subsequent_mask(n)
        logits = self.head(self.block(self.tok(input_ids) + self.pos(torch.arange(n)), src_mask=mask))
        logits, labels = logits[:, :-1].contiguous(), labels[:, 1:].contiguous()  # fault: any
        return F.cross_entropy(logits.view(-1, VOCAB), labels.view(-1))  # fault: any


model = Decoder()
optimizer = torch.optim.AdamW(model.parameters(), lr=4e-3)
for step, (x, y) in enumerate(batches(16)):
    loss = model(x, labels=y)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if step % 5 == 0:
        print(step, loss.item())
