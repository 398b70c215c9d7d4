"""Train a forecaster, then go back to the best checkpoint and continue at a lower rate."""
# from step: 121
import copy

import torch
from torch import nn

torch.manual_seed(9)
series = torch.sin(torch.arange(700) * 0.2) + 0.1 * torch.randn(700)
frames = series.unfold(0, 13, 1)
train, valid = frames[:560], frames[580:]
model = nn.Sequential(nn.Linear(12, 24), nn.Tanh(), nn.Linear(24, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.5)


def error(batch):
    return nn.functional.mse_loss(model(batch[:, :-1]), batch[:, -1:])


best_loss, best_state = float("inf"), None
for step in range(1, 241):
    loss = error(train[torch.randint(0, len(train), (32,))])
    model.zero_grad()
    loss.backward()
    optimizer.step()
    if step % 30 == 0:
        with torch.no_grad():
            valid_loss = error(valid).item()
        print(f"step {step} valid {valid_loss:.5f}")
        if valid_loss < best_loss:
            best_loss, best_state = valid_loss, copy.deepcopy(model.state_dict())
    if step == 120:
        model.load_state_dict(best_state, assign=True)  # fault: any
        optimizer.param_groups[0]["lr"] = 0.005
