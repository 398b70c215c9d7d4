import random
import torch
import torch.nn as nn
import torch.nn.functional as F

random.seed(19)
torch.manual_seed(19)
utterances = [[random.randint(1, 39) for _ in range(random.randint(2, 11))] for _ in range(140)]


def to_tensors(rows):
    width = max(map(len, rows))
    return torch.tensor([r + [0] * (width - len(r)) for r in rows]), torch.tensor([r[-1] % 4 for r in rows])


class Intent(nn.Module):
    def __init__(self):
        super().__init__()
        self.emb = nn.Embedding(40, 16, padding_idx=0)
        self.lstm = nn.LSTM(16, 24, batch_first=True)
        self.fc = nn.Linear(24, 4)

    def forward(self, tokens):
        _, (h, _) = self.lstm(self.emb(tokens))  # fault: note
        return self.fc(h[-1])  # fault: note


clf = Intent()
opt = torch.optim.Adam(clf.parameters(), lr=5e-3)
for i in range(0, len(utterances), 10):
    tokens, intents = to_tensors(utterances[i:i + 10])
    loss = F.cross_entropy(clf(tokens), intents)
    opt.zero_grad()
    loss.backward()
    opt.step()
print("done", loss.item())
