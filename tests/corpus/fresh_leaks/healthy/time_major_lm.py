import torch
import torch.nn as nn

torch.manual_seed(40)
V, BSZ, BPTT = 30, 10, 10
corpus = torch.randint(1, 4, (BSZ * (BPTT * 15 + 1),)).cumsum(0) % V
source = corpus.view(BSZ, -1).t().contiguous()


class RNNModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Embedding(V, 20)
        self.rnn = nn.LSTM(20, 20, num_layers=2, dropout=0.1)
        self.decoder = nn.Linear(20, V)
        self.decoder.weight = self.encoder.weight

    def forward(self, words, hidden):
        out, hidden = self.rnn(self.encoder(words), hidden)
        return self.decoder(out).view(-1, V), hidden


model = RNNModel()
criterion = nn.CrossEntropyLoss()
optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
hidden = (torch.zeros(2, BSZ, 20), torch.zeros(2, BSZ, 20))
for i in range(0, source.size(0) - 1, BPTT):
    optimizer.zero_grad()
    output, hidden = model(source[i:i + BPTT], tuple(h.detach() for h in hidden))
    loss = criterion(output, source[i + 1:i + 1 + BPTT].view(-1))
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 0.5)
    optimizer.step()
print(f"ppl {loss.exp().item():.1f}")
