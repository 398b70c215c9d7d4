import math
import torch
import torch.nn as nn

torch.manual_seed(9)
TRACKS, L, D = 40, 12, 24
sessions = (torch.randint(TRACKS, (120, 1)) + torch.randint(1, 4, (120, L + 1)).cumsum(1)) % TRACKS


class NextTrack(nn.Module):
    def __init__(self):
        super().__init__()
        self.track = nn.Embedding(TRACKS, D)
        self.slot = nn.Embedding(L, D)
        self.q, self.k, self.v = (nn.Linear(D, D, bias=False) for _ in range(3))
        self.norm = nn.LayerNorm(D)
        self.out = nn.Linear(D, TRACKS)
        self.register_buffer("mask", torch.tril(torch.ones(L, L), diagonal=1))  # fault: any

    def forward(self, played):
        h = self.track(played) + self.slot.weight
        scores = self.q(h) @ self.k(h).transpose(-2, -1) / math.sqrt(D)
        scores = scores.masked_fill(self.mask == 0, -1e9)  # fault: any
        h = self.norm(h + scores.softmax(-1) @ self.v(h))  # fault: any
        return self.out(h)


model = NextTrack()
loss_fn = nn.CrossEntropyLoss()
opt = torch.optim.Adam(model.parameters(), lr=5e-3, betas=(0.9, 0.98))
for batch in torch.utils.data.DataLoader(sessions, batch_size=8, shuffle=True):
    loss = loss_fn(model(batch[:, :-1]).transpose(1, 2), batch[:, 1:])
    opt.zero_grad()
    loss.backward()
    opt.step()
print("loss:", float(loss.detach()))
