import torch
from torch import nn
import torch.nn.functional as F

torch.manual_seed(2)
VOCAB, LENGTH, DIM, QUEUES = 60, 10, 32, 3
tickets = torch.randint(0, VOCAB, (192, LENGTH))
queues = tickets[:, 3] % QUEUES


class Router(nn.Module):
    def __init__(self):
        super().__init__()
        self.tok = nn.Embedding(VOCAB, DIM)
        self.pos = nn.Parameter(0.02 * torch.randn(1, LENGTH, DIM))
        layer = nn.TransformerEncoderLayer(DIM, 4, dim_feedforward=64, dropout=0.1)  # fault: any
        self.encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)  # fault: any
        self.head = nn.Linear(DIM, QUEUES)

    def forward(self, ids):
        h = self.tok(ids) + self.pos
        h = self.encoder(h)  # fault: any
        return self.head(h.mean(dim=1))


net = Router()
opt = torch.optim.AdamW(net.parameters(), lr=1e-3)
for i in range(0, len(tickets), 12):
    loss = F.cross_entropy(net(tickets[i:i + 12]), queues[i:i + 12])
    opt.zero_grad()
    loss.backward()
    opt.step()
print("final loss", loss.item())
