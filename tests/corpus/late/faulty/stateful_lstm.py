"""Train an LSTM on independent chunks, then carry its state from chunk to chunk."""
# from step: 121
import torch
from torch import nn

torch.manual_seed(22)
CHUNK, STEPS = 6, 200
phase = torch.rand(8, 1) * 6.28
signal = torch.sin(0.3 * torch.arange(CHUNK * STEPS + 1) + phase).unsqueeze(-1)


class Forecaster(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(1, 12, batch_first=True)
        self.out = nn.Linear(12, 1)

    def forward(self, x, state):
        hidden, state = self.lstm(x, state)
        return self.out(hidden), state


model = Forecaster()
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
state = None
for step in range(STEPS):
    chunk = signal[:, step * CHUNK : (step + 1) * CHUNK + 1]
    if step < 120:
        state = None
    else:
        state = (state[0].detach(), state[1])  # fault: any
    prediction, state = model(chunk[:, :-1], state)
    loss = nn.functional.mse_loss(prediction, chunk[:, 1:])
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if (step + 1) % 50 == 0:
        print(f"step {step + 1} loss {loss.item():.4f}")
