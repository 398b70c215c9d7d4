import torch
import torch.nn as nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence, pad_sequence
from torch.utils.data import DataLoader

torch.manual_seed(41)
sentences = [torch.randint(1, 35, (int(n),)) for n in torch.randint(3, 12, (112,))]


def collate(rows):
    tags = [1 + (r + r.roll(-1)) % 4 for r in rows]
    return pad_sequence(rows, True), torch.tensor([len(r) for r in rows]), pad_sequence(tags, True)


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.emb = nn.Embedding(35, 16)
        self.lstm = nn.LSTM(16, 16, bidirectional=True)
        self.fc = nn.Linear(32, 5)

    def forward(self, words, lengths):
        packed = pack_padded_sequence(self.emb(words), lengths, batch_first=True, enforce_sorted=False)
        h, _ = pad_packed_sequence(self.lstm(packed)[0], batch_first=True, total_length=words.size(1))
        return self.fc(h)


model = Tagger()
criterion = nn.CrossEntropyLoss(ignore_index=0)
opt = torch.optim.Adam(model.parameters(), lr=1e-2)
for words, lengths, tags in DataLoader(sentences, batch_size=8, shuffle=True, collate_fn=collate):
    loss = criterion(model(words, lengths).permute(0, 2, 1), tags)
    opt.zero_grad()
    loss.backward()
    opt.step()
print(loss.item())
