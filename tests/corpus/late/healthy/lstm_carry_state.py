"""Forecast sine waves with an LSTM, carrying state across windows later on."""
import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(0)


class Forecaster(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(1, 12, batch_first=True)
        self.out = nn.Linear(12, 1)

    def forward(self, x, state):
        h, state = self.lstm(x, state)
        return self.out(h), state


time = torch.arange(180 * 6 + 1) * 0.3
waves = torch.sin(time[None] + 6 * torch.rand(8, 1)).unsqueeze(-1)
model = Forecaster()
opt = torch.optim.Adam(model.parameters(), lr=1e-2)
state = None
for window in range(180):
    chunk = waves[:, window * 6:window * 6 + 7]
    pred, last = model(chunk[:, :-1], state)
    loss = F.mse_loss(pred, chunk[:, 1:])
    opt.zero_grad()
    loss.backward()
    opt.step()
    if window >= 100:
        state = (last[0].detach(), last[1].data)
print(f"loss {loss.item():.4f}")
