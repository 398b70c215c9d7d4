import torch
from torch import nn, optim

torch.manual_seed(15)
PITCHES = 24
tunes = (torch.randint(PITCHES, (1, 60)) + torch.randint(-2, 3, (17, 60)).cumsum(0)) % PITCHES


class Melody(nn.Module):
    def __init__(self, hidden=20):
        super().__init__()
        self.embed = nn.Embedding(PITCHES, 12)
        self.gru = nn.GRU(12, hidden, bidirectional=True)  # fault: any
        self.drop = nn.Dropout(0.1)
        self.decode = nn.Linear(2 * hidden, PITCHES)

    def forward(self, notes):
        h, _ = self.gru(self.embed(notes))  # fault: any
        return self.decode(self.drop(h)).log_softmax(-1)


model = Melody()
nll = nn.NLLLoss()
optimizer = optim.Adam(model.parameters(), lr=0.01)
for epoch in range(3):
    for chunk in tunes.split(10, dim=1):
        model.zero_grad()
        loss = nll(model(chunk[:-1]).reshape(-1, PITCHES), chunk[1:].reshape(-1))
        loss.backward()
        optimizer.step()
    print("epoch %d  nll %.3f" % (epoch, loss.item()))
