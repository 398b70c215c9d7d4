import torch
import torch.nn as nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(11)
words = torch.randint(0, 4, (64,))
mels = torch.randn(64, 10, 24) + torch.randn(4, 10, 1)[words]
loader = DataLoader(TensorDataset(mels, words), batch_size=8, shuffle=True)


class CRNN(nn.Module):
    def __init__(self):
        super().__init__()
        self.front = nn.Sequential(nn.Conv1d(10, 16, 3, padding=1), nn.ReLU(), nn.MaxPool1d(2))
        self.rnn = nn.GRU(16, 24)
        self.fc = nn.Linear(24, 4)

    def forward(self, x):
        x = self.front(x)
        b, c, t = x.shape
        x = x.view(t, b, c)  # fault: any
        _, h = self.rnn(x)
        return self.fc(h[-1])


model = CRNN()
criterion = nn.CrossEntropyLoss()
optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
for epoch in range(2):
    for x, y in loader:
        optimizer.zero_grad()
        loss = criterion(model(x), y)
        loss.backward()
        optimizer.step()
    print(f"epoch {epoch}: {loss.item():.4f}")
