import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.reader = nn.LSTM(4, 6, batch_first=True, bidirectional=True)
        self.head = nn.Linear(12, 2)

    def forward(self, x):
        states, (final, _) = self.reader(x)  # fault: zero-gradient
        summary = states[:, -1]  # fault: zero-gradient
        return self.head(summary)


model = Classifier()
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
for step in range(15):
    x = torch.randn(8, 7, 4)
    optimizer.zero_grad()
    F.cross_entropy(model(x), (x[:, 0, 0] > 0).long()).backward()
    optimizer.step()
