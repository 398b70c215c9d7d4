import torch
import torch.nn as nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

torch.manual_seed(17)
reviews = [torch.randint(1, 50, (int(n),)) for n in torch.randint(3, 15, (120,))]
dataset = [(r, int(r.float().mean() > 25)) for r in reviews]


def collate(items):
    texts, stars = zip(*items)
    return pad_sequence(texts, batch_first=True), torch.tensor(stars)


class Sentiment(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(50, 16, padding_idx=0)
        self.layer = nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0, batch_first=True)
        self.fc = nn.Linear(16, 2)

    def forward(self, ids):
        h = self.layer(self.embed(ids), src_key_padding_mask=ids.eq(0))
        return self.fc(h.mean(dim=1))  # fault: note


model = Sentiment()
opt = torch.optim.Adam(model.parameters(), lr=3e-3)
for ids, y in DataLoader(dataset, batch_size=8, shuffle=True, collate_fn=collate):
    opt.zero_grad()
    loss = nn.functional.cross_entropy(model(ids), y)
    loss.backward()
    opt.step()
print(loss.item())
