import torch
import torch.nn as nn

torch.manual_seed(18)
PAD, BOS, EOS, V, MAXLEN = 0, 1, 2, 29, 14
names = torch.full((128, MAXLEN), PAD)
for row in names:
    n = int(torch.randint(3, MAXLEN - 1, ()))
    row[0], row[n + 1] = BOS, EOS
    row[1:n + 1] = 3 + (torch.randint(26, ()) + torch.randint(1, 4, (n,)).cumsum(0)) % 26


class Namer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(V, 16, padding_idx=PAD)
        self.gru = nn.GRU(16, 32, batch_first=True)
        self.out = nn.Linear(32, V)

    def forward(self, letters):
        return self.out(self.gru(self.embed(letters))[0])


model = Namer()
criterion = nn.CrossEntropyLoss()  # fault: note
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
for batch in names.chunk(16):
    logits = model(batch[:, :-1])
    loss = criterion(logits.reshape(-1, V), batch[:, 1:].reshape(-1))  # fault: note
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(f"loss {loss.item():.3f}")
