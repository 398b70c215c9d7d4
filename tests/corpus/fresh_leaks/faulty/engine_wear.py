import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset


class Engines(Dataset):
    def __init__(self, n):
        self.wear = torch.rand(n, 1)
        self.readings = 0.3 * torch.randn(n, 15, 5) + self.wear[:, None] * torch.linspace(0, 2, 15)[:, None]

    def __len__(self):
        return len(self.wear)

    def __getitem__(self, i):
        return {"readings": self.readings[i], "wear": self.wear[i]}


class Regressor(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(input_size=5, hidden_size=20)  # fault: any
        self.out = nn.Linear(20, 1)

    def forward(self, readings):
        states, _ = self.lstm(readings)  # fault: any
        return self.out(states[:, -1, :])


def main():
    torch.manual_seed(5)
    model = Regressor()
    opt = torch.optim.RMSprop(model.parameters(), lr=3e-3)
    for batch in DataLoader(Engines(160), batch_size=10, shuffle=True):
        opt.zero_grad()
        loss = nn.functional.mse_loss(model(batch["readings"]), batch["wear"])
        loss.backward()
        opt.step()
    print("mse", loss.item())


if __name__ == "__main__":
    main()
