"""Train an autoencoder and roll back to the best weights half way."""
import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(0)
data = torch.tanh(torch.randn(900, 4) @ torch.randn(4, 14))
train, held_out = data[:700], data[700:]
encoder = nn.Sequential(nn.Linear(14, 20), nn.ELU(), nn.Linear(20, 4))
decoder = nn.Sequential(nn.Linear(4, 20), nn.ELU(), nn.Linear(20, 14))
model = nn.Sequential(encoder, decoder)
opt = torch.optim.Adamax(model.parameters(), lr=1e-2)
best, saved = float("inf"), None

for step in range(1, 261):
    x = train[torch.randint(700, (48,))]
    loss = F.mse_loss(model(x), x)
    model.zero_grad()
    loss.backward()
    opt.step()
    if step % 25 == 0:
        with torch.no_grad():
            score = F.mse_loss(model(held_out), held_out).item()
        if score < best:
            best = score
            saved = [{k: v.clone() for k, v in m.state_dict().items()} for m in model]
    if step == 120:
        encoder.load_state_dict(saved[0])
        decoder.load_state_dict(saved[1], assign=True)
        opt = torch.optim.Adamax(model.parameters(), lr=1e-2)
print(f"best {best:.4f}")
