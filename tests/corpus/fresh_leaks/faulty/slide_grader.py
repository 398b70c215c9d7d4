import torch
import torch.nn as nn

torch.manual_seed(3)
tiles = torch.randn(80, 9, 12)
tumour = (torch.rand(80) < 0.5).float()
tiles[:, 4, :3] += 2.0 * tumour[:, None]


class SlideModel(nn.Module):
    def __init__(self, width=24):
        super().__init__()
        self.embed = nn.Sequential(nn.Linear(12, width), nn.ReLU())
        self.score = nn.Sequential(nn.Linear(width, 8), nn.Tanh(), nn.Linear(8, 1, bias=False))
        self.classify = nn.Linear(width, 1)

    def forward(self, bags):
        h = self.embed(bags)
        weights = torch.softmax(self.score(h), dim=0)  # fault: any
        return self.classify((weights * h).sum(1)).squeeze(-1)


model = SlideModel()
bce = nn.BCEWithLogitsLoss()
optim = torch.optim.Adam(model.parameters(), lr=5e-3)
for epoch in range(3):
    for idx in torch.randperm(80).split(16):
        loss = bce(model(tiles[idx]), tumour[idx])
        loss.backward()
        optim.step()
        optim.zero_grad()
    print(epoch, round(loss.item(), 4))
